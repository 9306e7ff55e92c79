"""Going back to the last state that is known to be good, without a restart.

A snapshot is taken as a step begins, and is trusted only once that step has passed every check on every rank.
Schedulers, learning rates, step counters and the data go on from where they are.
"""

from lightning_nanwatch.capture.events import BatchStarted, ModelsChanged, RunStarted, on_event
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.engine.snapshot import Snapshot


class Rollback:
    """Keeps the snapshots of one run."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._group = context.group
        self._interval = context.options.snapshot_every_n_steps
        self._good: Snapshot | None = None
        self._candidate: Snapshot | None = None
        self._steps = 0  # This counts from the last good snapshot, or from the last rollback to it.
        self._retries = 0
        context.events.add(self)
        context.patches.callback(vars(self).update, _good=None, _candidate=None)

    @on_event
    def _start(self, event: RunStarted) -> None:
        self._take()
        self._trust()

    @on_event
    def _begin_again(self, event: ModelsChanged) -> None:
        """A snapshot knows neither a new model nor the weights that were loaded into it."""
        if event.has_joined:
            self._good = None
            self._candidate = None
            self._steps = self._interval

    @on_event
    def _take_if_due(self, event: BatchStarted) -> None:
        if len(event.step.micro_batches) == 1 and self._steps >= self._interval:
            self._take()

    def step_passed(self) -> None:
        """A step has passed every check on every rank. This is collective."""
        if self._steps >= self._interval:
            self._trust()
        self._steps += 1

    def _take(self) -> None:
        self._candidate = None  # It is freed before the next is made, so that at most two are in memory.
        with self._group.errors.tolerated("take a snapshot"):
            self._candidate = Snapshot(self._context.view)

    def _trust(self) -> None:
        candidate = self._candidate
        self._candidate = None
        self._steps = 0
        votes = self._group.gather("a snapshot", lambda: candidate is not None and candidate.finite)
        if sum(votes.values()) == self._group.world_size:
            self._good = candidate
            self._retries = 0

    def refusal(self) -> str | None:
        if self._good is None:
            return "no snapshot of sound state could be taken"
        if self._retries >= self._context.options.max_rollbacks:
            return f"{self._retries} rollbacks to step {self._good.step} have not helped, which is max_rollbacks"
        return None

    def perform(self, counts: bool) -> str:
        """Go back, and say how the model is left. ``counts`` is False if the run stops afterwards."""
        if self._good is None:
            return "damaged; no checkpoint was written from it"
        self._go_back(self._good)
        self._context.damage.awaits_rollback = self._group.is_alone
        self._context.tally.rollbacks += counts
        return f"weights, buffers and optimizer are as before step {self._good.step}; schedulers and counters go on"

    def follow(self) -> bool:
        """Some rank has gone back alone and has reported it. Now all go back, if there is a snapshot."""
        damage = self._context.damage
        if self._good is not None:
            self._context.tally.rollbacks += not damage.awaits_rollback
            self._go_back(self._good)
        damage.awaits_rollback = False
        return self._good is not None

    def _go_back(self, snapshot: Snapshot) -> None:
        snapshot.restore()
        self._candidate = None
        self._steps = 0
        self._retries += not self._context.damage.awaits_rollback
