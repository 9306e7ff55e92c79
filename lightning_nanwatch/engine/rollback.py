"""Going back to the last state that is known to be good, without a restart.

A snapshot is taken as a step begins, and is trusted only once that step has passed every check on every rank.
Schedulers, learning rates, step counters and the data go on from where they are.
"""

from collections.abc import Iterable

from typing_extensions import override

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.comm.exchange import Row
from lightning_nanwatch.engine.check import Check, Context
from lightning_nanwatch.engine.snapshot import Snapshot
from lightning_nanwatch.records.finding import Finding
from lightning_nanwatch.records.table import Table


class Rollback(Check):
    """Keeps the snapshots. It judges after all other checks, so it hears only of the steps that they have let pass."""

    switches = ("step_begins", "rolled_back")

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._settings, self._tally = context.settings.rollback, context.settings.tally
        self._good: Snapshot | None = None
        self._candidate: Snapshot | None = None
        self._steps = 0  # This counts from the last good snapshot, or from the last rollback to it.
        self._retries = 0

    @override
    def start(self) -> None:
        self._take()
        self._trust()

    @override
    def batch_start(self, step: Step) -> None:
        if len(step.micro_batches) == 1 and self._steps >= self._settings.every_n_steps:
            self._take()

    @override
    def measure(self, step: Step, row: Row) -> None:
        row["step_begins"] = not (step.exchanges or step.updates or step.moved_midway)
        row["rolled_back"] = self.context.awaits_rollback

    @override
    def exchanged(self, step: Step, table: Table) -> None:
        if table.high("rolled_back"):
            self._follow(step)

    @override
    def judge(self, step: Step, table: Table) -> Iterable[Finding]:
        if step.sound and table.high("step_begins"):
            if self._steps >= self._settings.every_n_steps:
                self._trust()
            self._steps += 1
        return ()

    @override
    def all_finished(self) -> None:
        if self.group.first("a rollback", lambda: self.context.awaits_rollback):
            self._follow(None)

    @override
    def close(self, error: BaseException | None) -> None:
        self._good = self._candidate = None

    def _take(self) -> None:
        self._candidate = None  # It is freed before the next is made, so that at most two are in memory.
        with self.group.errors.tolerated("take a snapshot"):
            self._candidate = Snapshot(self.context.watcher)

    def _trust(self) -> None:
        candidate, self._candidate, self._steps = self._candidate, None, 0
        votes = self.group.gather("a snapshot", lambda: candidate is not None and candidate.finite)
        if sum(votes.values()) == self.group.world_size:
            self._good, self._retries = candidate, 0

    def refusal(self) -> str | None:
        """Why the run cannot go on after another rollback, if it cannot."""
        if self._good is None:
            return "no snapshot of sound state could be taken"
        if self._retries >= self._settings.retries:
            return f"{self._retries} rollbacks to step {self._good.step} have not helped, which is max_rollbacks"
        return None

    def perform(self, step: Step | None, counts: bool) -> str:
        """Go back, and return the ``State`` line of the message. ``counts`` is False if the run stops afterwards."""
        if self._good is None:
            return "damaged; no checkpoint was written from it"
        self._go_back(step, self._good)
        self.context.awaits_rollback = self.group.is_alone
        self._tally.rollbacks += counts
        return f"weights, buffers and optimizer are as before step {self._good.step}; schedulers and counters go on"

    def _follow(self, step: Step | None) -> None:
        """Some rank has gone back alone and has reported it. Now all go back, so that their weights stay alike."""
        if self._good is not None:
            self._tally.rollbacks += not self.context.awaits_rollback
            self._go_back(step, self._good)
        self.context.awaits_rollback = False

    def _go_back(self, step: Step | None, snapshot: Snapshot) -> None:
        snapshot.restore()
        if step is not None:
            step.dropped, step.moved_midway = True, False
        self._candidate, self._steps = None, 0
        self._retries += not self.context.awaits_rollback
