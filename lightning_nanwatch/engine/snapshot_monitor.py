"""Tells the rollback policy when steps begin and pass. It judges last, so it hears only of steps that all let by."""

from typing import TYPE_CHECKING

from typing_extensions import override

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.comm.exchange import Row
from lightning_nanwatch.engine.check import Monitor
from lightning_nanwatch.engine.rollback import Rollback
from lightning_nanwatch.records.table import Table

if TYPE_CHECKING:
    from lightning_nanwatch.engine.session import Session


class SnapshotMonitor(Monitor):
    switches = ("step_begins", "rolled_back")

    def __init__(self, session: "Session", rollback: Rollback) -> None:
        super().__init__(session)
        self._rollback = rollback

    @override
    def start(self) -> None:
        self._rollback.start()

    @override
    def batch_start(self, step: Step) -> None:
        if len(step.micro_batches) == 1:
            self._rollback.before_step()

    @override
    def measure(self, step: Step, row: Row) -> None:
        row["step_begins"] = not (step.exchanges or step.updates or step.moved_midway)
        row["rolled_back"] = self._rollback.went_alone

    @override
    def exchanged(self, step: Step, table: Table) -> None:
        if table.high("rolled_back"):
            self._rollback.follow(step)

    @override
    def judge(self, step: Step, table: Table) -> None:
        if step.sound and table.high("step_begins"):
            self._rollback.step_passed()

    @override
    def last_meeting(self) -> None:
        if any(self.run.gather("a rollback", lambda: self._rollback.went_alone).values()):
            self._rollback.follow(None)
