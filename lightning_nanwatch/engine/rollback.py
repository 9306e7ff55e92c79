"""Going back to the last state known to be good, without a restart.

A snapshot is taken as a step begins, and trusted only once that step has passed every check on every rank.
Schedulers, learning rates, step counters and the data go on from where they are.
"""

from dataclasses import dataclass, replace

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.step_watcher import StepWatcher
from lightning_nanwatch.comm.rank_group import Run
from lightning_nanwatch.engine.responder import Responder
from lightning_nanwatch.engine.snapshot import Snapshot
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.tally import Tally


@dataclass(frozen=True)
class RollbackSettings:
    every_n_steps: int = 100
    retries: int = 5


class Rollback:
    def __init__(
        self, run: Run, watcher: StepWatcher, responder: Responder, settings: RollbackSettings, tally: Tally
    ) -> None:
        self._run, self._watcher, self._responder, self._settings = run, watcher, responder, settings
        self._tally, self.retries = tally, settings.retries
        self._good: Snapshot | None = None
        self._candidate: Snapshot | None = None
        self._steps = self._retries = 0  # since the last good snapshot, or since going back to it
        #: This rank has gone back by itself, and the others are still to follow.
        self.went_alone = False

    def start(self) -> None:
        """Collective. The state that the run begins with is the first to go back to."""
        self._take()
        self._trust()

    @property
    def _due(self) -> bool:
        return self._steps >= self._settings.every_n_steps

    def before_step(self) -> None:
        if self._due:
            self._take()

    def _take(self) -> None:
        self._candidate = None  # before the next is made, so that two at most are in memory
        with self._run.errors.tolerated("take a snapshot"):
            self._candidate = Snapshot(self._run, self._watcher)

    def step_passed(self) -> None:
        """Collective."""
        if self._due:
            self._trust()
        self._steps += 1

    def _trust(self) -> None:
        candidate, self._candidate, self._steps = self._candidate, None, 0
        votes = self._run.gather("a snapshot", lambda: candidate is not None and candidate.finite)
        if sum(votes.values()) == self._run.world_size:
            self._good, self._retries = candidate, 0

    def refusal(self) -> str | None:
        if self._good is None:
            return "no snapshot of sound state could be taken"
        if self._retries >= self._settings.retries:
            return f"{self._retries} rollbacks to step {self._good.step} have not helped, which is max_rollbacks"
        return None

    def _go_back(self, step: Step | None, snapshot: Snapshot) -> None:
        snapshot.restore()
        if step is not None:
            step.dropped, step.moved_midway = True, False
        self._candidate, self._steps = None, 0
        self._retries += not self.went_alone

    def follow(self, step: Step | None) -> None:
        """Collective. Some rank has gone back alone, and has reported it. All go back, so that they stay alike."""
        if self._good is not None:
            self._tally.rollbacks += not self.went_alone
            self._go_back(step, self._good)
        self.went_alone = False

    def perform(self, step: Step | None, incident: Incident) -> None:
        """Go back, and report the incident. It raises if there are no retries left."""
        details, refusal = incident.details, self.refusal()
        if step is not None:
            step.dropped = True
        if self._good is None:
            details = details | {"State": "damaged; no checkpoint was written from it"}
        else:
            self._go_back(step, self._good)
            self.went_alone = self._run.is_alone
            self._tally.rollbacks += not refusal
            state = (
                f"weights, buffers and optimizer are as before step {self._good.step}; schedulers and counters go on"
            )
            details = details | {"State": state}
        details = details | {"Limit": refusal} if refusal else details
        self._responder.report(replace(incident, action="raise" if refusal else "rollback", details=details))
