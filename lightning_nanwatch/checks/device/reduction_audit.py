"""Checks during training that the reduced gradient is the mean of the ranks' own."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from typing_extensions import override

from lightning_nanwatch.capture.gradient_sketch import PROJECTIONS, Sketch, signs
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.checks.device import judge
from lightning_nanwatch.comm.exchange import Row
from lightning_nanwatch.doctor.link_test import failed_link_test
from lightning_nanwatch.engine.check import Check, Context
from lightning_nanwatch.records.finding import Finding
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.table import Table

_FIRST_STEPS = 2  # Each of this many first steps is audited.
_MAX_EARLY_AUDITS = 3  # After this many early audits, odd norms no longer bring an audit forward.
_PROBE_SIZES = range(8, 1 << 14)
_LOCAL, _REDUCED = ([f"{name}_{index}" for index in range(PROJECTIONS)] for name in ("local", "reduced"))


class ReductionAudit(Check):
    columns = (*_LOCAL, *_REDUCED)
    switches = ("audited",)

    def __init__(self, context: Context, every_n_steps: int) -> None:
        super().__init__(context)
        self._tap, self._interval = context.watcher.tap, every_n_steps
        self._parameters = self._tap.averaged_parameters if self.responder.wants("link_fault") else []
        self._signs = signs(self.group.device)
        self._steps = self._early_audits = self._judged_exchange = 0
        self._audit_next = False
        self._sketch: Sketch | None = None
        self._largest_own = 0.0  # This is the largest of the ranks' own gradient norms at the last step.
        # An early table shows odd norms one step late, when only this parameter's own gradient is still at hand.
        small = (each for each in self._parameters if each.is_floating_point() and each.numel() in _PROBE_SIZES)
        self._probe = list(islice(small, int(context.watcher.overlaps)))

    @override
    def batch_start(self, step: Step) -> None:
        due = self._audit_next or self._steps < _FIRST_STEPS or self._steps % self._interval == 0
        if due and self._parameters and not judge.is_lossy(self._tap.comm_hook):
            self._tap.sketch = self._sketch = Sketch(self._parameters, self.group.device)
        elif self._probe and self._tap.reads_during_reduction:
            self._tap.sketch = self._sketch = Sketch(self._probe, self.group.device, is_probe=True)

    @override
    def measure(self, step: Step, row: Row) -> None:
        sketch, self._tap.sketch = self._tap.sketch, None
        if sketch is None or sketch.is_probe or sketch.local is None or sketch.reduced is None:
            return
        if not self._tap.unfinished_reduction():
            for names, values in ((_LOCAL, sketch.local), (_REDUCED, sketch.reduced)):
                row.update(zip(names, (self._signs * values).sum(1), strict=True))
            row["audited"] = 1

    @override
    def judge(self, step: Step, table: Table) -> Iterator[Finding]:
        self._steps += 1
        is_early, own = bool(table.high("early")), table.high("grad_norm")
        earlier, self._largest_own = self._largest_own, own
        if table.low("audited"):
            self._early_audits += self._audit_next
            self._audit_next = False
            local, reduced = (np.array([table[name] for name in each], dtype=float).T for each in (_LOCAL, _REDUCED))
            if judge.wrong_ranks(local, reduced, float(np.sqrt(np.square(local).mean())), self._allowed()):
                yield from self._compare(may_test_link=True)
        elif self._parameters and self._early_audits < _MAX_EARLY_AUDITS:
            is_known = not is_early or self._judged_exchange == self.group.progress.exchanges - 1
            self._audit_next = is_known and judge.looks_odd(table, earlier if is_early else own)
            if self._audit_next and is_early and self._probe:
                yield from self._compare(may_test_link=False)
        self._judged_exchange = self.group.progress.exchanges

    def _allowed(self) -> float:
        epsilons = [torch.finfo(dtype).eps for dtype in {each.dtype for each in self._parameters}]
        return judge.tolerance(
            max(*epsilons, judge.BFLOAT16_EPSILON * bool(self._tap.comm_hook)), self.group.world_size
        )

    def _compare(self, may_test_link: bool) -> Iterator[Finding]:
        """Compare the ranks' whole sketches. This is collective."""
        sketch = self._sketch

        def look() -> tuple[np.ndarray, ...] | None:
            """Return this rank's sketches, or None if the user's code may have changed the gradients."""
            if sketch is None or sketch.local is None or sketch.reduced is None:
                return None
            if sketch.overwritten or self._tap.user_code_in_between():
                return None
            return tuple(each.detach().flatten().float().cpu().numpy() for each in (sketch.local, sketch.reduced))

        def decide(seen: dict[int, Any]) -> Incident | str | None:
            if len(seen) < self.group.world_size or None in seen.values():
                return "no proof" if may_test_link else None
            return judge.judge_reduction(seen, self._allowed())

        found = self.group.agree("the reduced gradient", look, decide)
        if incident := failed_link_test(self.group) if isinstance(found, str) else found:
            yield Finding(replace(incident, action="raise"), state=judge.STATE)
