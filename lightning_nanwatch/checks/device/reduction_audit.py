"""Checks during training that the reduced gradient is the mean of the ranks' own."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_nanwatch.capture.events import BatchStarted, ModelsChanged, TableArrived, UpdateAllowed, on_event
from lightning_nanwatch.capture.gradient_sketch import PROJECTIONS, Sketch, signs
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.checks.device import judge
from lightning_nanwatch.comm.exchange import Row
from lightning_nanwatch.doctor.link_test import failed_link_test
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.finding import Finding
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.table import Table

_INTERVAL = 100
_FIRST_STEPS = 2  # Each of this many first steps is audited.
_MAX_EARLY_AUDITS = 3  # After this many early audits, odd norms no longer bring an audit forward.
_PROBE_SIZES = range(8, 1 << 14)
_LOCAL, _REDUCED = ([f"{name}_{index}" for index in range(PROJECTIONS)] for name in ("local", "reduced"))
_APPLIED = _REDUCED[0]


class ReductionAudit(Check):
    """A row without an audit has the norm of the last update's gradients. Odd norms bring the next audit forward."""

    needs_peers = True
    kind = "link_fault"
    columns = (*_LOCAL, *_REDUCED)
    switches = ("audited", "has_applied")

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tap = self.view.tap
        self._interval = context.options.every_n_steps or _INTERVAL
        self._signs = signs(self.group.device)
        self._steps = 0
        self._early_audits = 0
        self._audit_next = False
        self._sketch: Sketch | None = None
        self._applied_norm: float | None = None
        self._largest_own = 0.0  # This is the largest of the ranks' own gradient norms in the latest table.
        self._earlier_own = 0.0  # This is the same for the table before.
        self._is_lossy = judge.is_lossy(self._tap.comm_hook)

    @property
    def _parameters(self) -> list[Tensor]:
        return self._tap.averaged_parameters

    @on_event
    def _forget_sketch(self, event: ModelsChanged) -> None:
        self._sketch = None

    @on_event
    def _ask_for_sketch(self, event: BatchStarted) -> None:
        is_due = self._audit_next or self._steps < _FIRST_STEPS or self._steps % self._interval == 0
        if is_due:
            self._is_lossy = judge.is_lossy(self._tap.comm_hook)
        # Odd norms show one step late, when only one small parameter's own gradient is still at hand.
        small = (each for each in self._parameters if each.is_floating_point() and each.numel() in _PROBE_SIZES)
        parameters = self._parameters if is_due else list(islice(small, 1))
        if parameters and not self._is_lossy:
            self._tap.sketch = self._sketch = Sketch(parameters, self.group.device, is_probe=not is_due)

    @on_event
    def _note_update(self, event: TableArrived | UpdateAllowed) -> None:
        if isinstance(event, UpdateAllowed):
            self._applied_norm = event.update.gradient_norm
        else:
            self._applied_norm = None
            self._earlier_own = self._largest_own
            self._largest_own = event.table.high("grad_norm")

    @override
    def measure(self, step: Step, row: Row) -> None:
        sketch = self._tap.sketch
        self._tap.sketch = None
        if self._applied_norm is not None and math.isfinite(self._applied_norm):
            row[_APPLIED] = self._applied_norm
            row["has_applied"] = 1
        if sketch is None or sketch.is_probe or sketch.local is None or sketch.reduced is None:
            return
        if not self._tap.unfinished_reduction():
            for names, values in ((_LOCAL, sketch.local), (_REDUCED, sketch.reduced)):
                row.update(zip(names, (self._signs * values).sum(1), strict=True))
            row |= {"audited": 1, "has_applied": 0}

    @override
    def judge(self, step: Step, table: Table) -> Iterator[Finding]:
        self._steps += 1
        if table.low("audited"):
            self._early_audits += self._audit_next
            self._audit_next = False
            local, reduced = (np.array([table[name] for name in each], dtype=float).T for each in (_LOCAL, _REDUCED))
            if judge.wrong_ranks(local, reduced, float(np.sqrt(np.square(local).mean())), self._allowed()):
                yield from self._compare()
        elif self._parameters and self._early_audits < _MAX_EARLY_AUDITS and table.low("has_applied"):
            self._audit_next = judge.looks_odd(table.low(_APPLIED), table.high(_APPLIED), self._earlier_own)
            if self._audit_next:
                yield from self._compare()

    def _allowed(self) -> float:
        epsilons = [torch.finfo(dtype).eps for dtype in {each.dtype for each in self._parameters}]
        return judge.tolerance(
            max(*epsilons, judge.BFLOAT16_EPSILON * bool(self._tap.comm_hook)), self.group.world_size
        )

    def _compare(self) -> Iterator[Finding]:
        """Compare the ranks' whole sketches. This is collective."""
        sketch = self._sketch

        def look() -> tuple[np.ndarray, ...] | None:
            if sketch is None or sketch.local is None or sketch.reduced is None or self._is_lossy:
                return None
            parts = (sketch.local, sketch.reduced, torch.zeros(()) if sketch.size is None else sketch.size)
            return tuple(each.detach().flatten().float().cpu().numpy() for each in parts)

        def decide(seen: dict[int, Any]) -> Incident | None:
            is_complete = len(seen) == self.group.world_size and all(seen.values())
            return judge.judge_reduction(seen, self._allowed()) if is_complete else None

        def may_be_the_users() -> bool:
            return sketch is None or sketch.overwritten or self._tap.user_code_in_between() is not None

        incident = self.group.agree("the reduced gradient", look, decide)
        if incident is not None and self.group.first("the gradients' hooks", may_be_the_users):
            incident = failed_link_test(self.group)  # Only known values are proof then.
        if incident is not None:
            yield Finding(replace(incident, action="raise"), state=judge.STATE)
