"""Checks during training that the reduced gradient is the mean of the ranks' own."""

from collections.abc import Iterator
from dataclasses import replace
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
_LOCAL, _REDUCED = ([f"{name}_{index}" for index in range(PROJECTIONS)] for name in ("local", "reduced"))


class ReductionAudit(Check):
    columns = (*_LOCAL, *_REDUCED)
    switches = ("audited",)

    def __init__(self, context: Context, every_n_steps: int) -> None:
        super().__init__(context)
        self._tap, self._interval = context.watcher.tap, every_n_steps
        self._parameters = self._tap.averaged_parameters if self.responder.wants("link_fault") else []
        self._signs = signs(self.group.device)
        self._steps = self._early_audits = 0
        self._audit_next = False
        self._sketch: Sketch | None = None

    @override
    def batch_start(self, step: Step) -> None:
        due = self._audit_next or self._steps < _FIRST_STEPS or self._steps % self._interval == 0
        if due and self._parameters and not judge.is_lossy(self._tap.comm_hook):
            self._tap.sketch = self._sketch = Sketch(self._parameters, self.group.device)

    @override
    def measure(self, step: Step, row: Row) -> None:
        sketch, self._tap.sketch = self._tap.sketch, None
        if sketch is None or sketch.local is None or sketch.reduced is None:
            return
        if not self._tap.unfinished_reduction():
            for names, values in ((_LOCAL, sketch.local), (_REDUCED, sketch.reduced)):
                row.update(zip(names, (self._signs * values).sum(1), strict=True))
            row["audited"] = 1

    @override
    def judge(self, step: Step, table: Table) -> Iterator[Finding]:
        self._steps += 1
        if table.low("audited"):
            self._early_audits += self._audit_next
            self._audit_next = False
            yield from self._audit(table)
        elif self._parameters and self._early_audits < _MAX_EARLY_AUDITS:
            self._audit_next = judge.looks_odd(table)

    def _audit(self, table: Table) -> Iterator[Finding]:
        sketch, hook = self._sketch, self._tap.comm_hook
        epsilons = [torch.finfo(dtype).eps for dtype in {each.dtype for each in self._parameters}]
        allowed = judge.tolerance(max(*epsilons, judge.BFLOAT16_EPSILON * bool(hook)), self.group.world_size)
        local, reduced = (np.array([table[name] for name in names], dtype=float).T for names in (_LOCAL, _REDUCED))
        if not judge.wrong_ranks(local, reduced, float(np.sqrt(np.square(local).mean())), allowed):
            return

        def look() -> tuple[np.ndarray, ...] | None:
            """Return this rank's sketches, or None if the user's code may have changed the gradients."""
            assert sketch is not None
            if sketch.overwritten or self._tap.user_code_in_between():
                return None
            return tuple(each.cpu().numpy() for each in (sketch.local, sketch.reduced) if each is not None)

        def decide(seen: dict[int, Any]) -> Incident | str | None:
            if len(seen) < self.group.world_size or None in seen.values():
                return "no proof"
            return judge.judge_reduction(seen, allowed)

        found = self.group.agree("the reduced gradient", look, decide)
        if incident := failed_link_test(self.group) if isinstance(found, str) else found:
            yield Finding(replace(incident, action="raise"), state=judge.STATE)
