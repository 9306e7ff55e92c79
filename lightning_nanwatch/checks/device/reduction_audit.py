"""The part of ``DeviceCheck`` that runs during training: is the reduced gradient the mean of the local ones?"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from typing_extensions import override

from lightning_nanwatch.capture.gradient_sketch import PROJECTIONS, Sketch, signs
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.checks.device import judge as reduction
from lightning_nanwatch.comm.exchange import Row
from lightning_nanwatch.doctor.link_test import failed_link_test
from lightning_nanwatch.engine.check import Monitor
from lightning_nanwatch.engine.session import Session
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.table import Table

_OPENING = 2  # steps that are all audited
_FALSE_LEADS = 3  # after which odd norms no longer bring an audit forward
_LOCAL, _REDUCED = ([f"{name}_{index}" for index in range(PROJECTIONS)] for name in ("local", "reduced"))


class ReductionAudit(Monitor):
    columns = (*_LOCAL, *_REDUCED)
    switches = ("audited",)

    def __init__(self, session: Session, every_n_steps: int) -> None:
        super().__init__(session)
        self._tap, self._interval = session.watcher.tap, every_n_steps
        self._parameters = self._tap.averaged_parameters if self.responder.wants("link_fault") else []
        self._signs = signs(self.run.device)
        self._steps = self._false_leads = 0
        self._lead = False
        self._sketch: Sketch | None = None

    @override
    def batch_start(self, step: Step) -> None:
        due = self._lead or self._steps < _OPENING or self._steps % self._interval == 0
        if due and self._parameters and not reduction.is_lossy(self._tap.comm_hook):
            self._tap.sketch = self._sketch = Sketch(self._parameters, self.run.device)

    @override
    def measure(self, step: Step, row: Row) -> None:
        sketch, self._tap.sketch = self._tap.sketch, None
        if sketch is not None and sketch.local is not None and sketch.reduced is not None and self._tap.has_reduced():
            for names, values in ((_LOCAL, sketch.local), (_REDUCED, sketch.reduced)):
                row.update(zip(names, (self._signs * values).sum(1), strict=True))
            row["audited"] = 1

    @override
    def judge(self, step: Step, table: Table) -> None:
        self._steps += 1
        if table.low("audited"):
            self._false_leads += self._lead
            self._lead = False
            self._audit(step, table)
        elif self._parameters and self._false_leads < _FALSE_LEADS:
            self._lead = reduction.looks_odd(table)

    def _audit(self, step: Step, table: Table) -> None:
        sketch, hook = self._sketch, self._tap.comm_hook
        epsilons = [torch.finfo(dtype).eps for dtype in {each.dtype for each in self._parameters}]
        allowed = reduction.tolerance(max(*epsilons, reduction.BFLOAT16_EPSILON * bool(hook)), self.run.world_size)
        local, reduced = (np.array([table[name] for name in names], dtype=float).T for names in (_LOCAL, _REDUCED))
        if not reduction.wrong_ranks(local, reduced, float(np.sqrt(np.square(local).mean())), allowed):
            return

        def look() -> tuple[np.ndarray, ...] | None:
            """None if the user's code may have changed the gradients, so that the sketches prove nothing."""
            assert sketch is not None
            if sketch.overwritten or self._tap.user_code_in_between():
                return None
            return tuple(each.cpu().numpy() for each in (sketch.local, sketch.reduced) if each is not None)

        def decide(seen: dict[int, Any]) -> Incident | str | None:
            if len(seen) < self.run.world_size or None in seen.values():
                return "no proof"
            return reduction.judge_reduction(seen, allowed)

        found = self.run.agree("the reduced gradient", look, decide)
        if incident := failed_link_test(self.run) if isinstance(found, str) else found:
            self.session.watcher.drop(step)
            self.responder.stop(replace(incident, details=incident.details | {"State": reduction.STATE}))
