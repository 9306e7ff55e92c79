"""Checking the weights and buffers between steps, before a validation or a checkpoint relies on them.

Each rank checks its own, and a sound rank goes straight on. Only one that finds damage looks for the others.
"""

from functools import partial

from lightning_nanwatch.capture.step_watcher import StepWatcher
from lightning_nanwatch.checks.nonfinite.evidence import Evidence
from lightning_nanwatch.checks.nonfinite.examine import examine_state, overflowed_moments
from lightning_nanwatch.checks.nonfinite.guard import NonfinitePolicy
from lightning_nanwatch.checks.nonfinite.judge import judge_moments, judge_outside, judge_state
from lightning_nanwatch.comm.rank_group import Run
from lightning_nanwatch.engine.responder import Responder


class StateGuard:
    def __init__(self, run: Run, watcher: StepWatcher, responder: Responder, policy: NonfinitePolicy) -> None:
        self._run, self._watcher, self._responder, self._policy = run, watcher, responder, policy
        self._post_moments = responder.topic("the optimizers' state", judge_moments, lambda _: "moments")
        self._post_outside = responder.topic("the buffers", judge_outside, lambda _: "outside")
        self._outside: set[str] = set()

    def before_checkpoint(self) -> None:
        """Ranks that hold shards save together, so they also decide together."""
        if not self._run.sharded:
            return self.check()
        try:
            self._act(self._run.gather("the model's state", self._look))
        finally:
            self._run.part()

    def between_loops(self) -> None:
        self.check()
        self._post_moments(partial(overflowed_moments, self._run))

    def loop_end(self) -> None:
        if "nonfinite" not in self._responder.rules.fatal:
            self._post_outside(lambda: self._look().buffers_outside)

    def check(self) -> None:
        run, own = self._run, None
        with run.errors.tolerated("examine the model's state", "It is checked again at the next step."):
            own = self._look()
        if own is None:
            return
        self._policy.checkpoints.damaged = own.shows_damage
        if not own.shows_damage or (self._policy.action == "warn" and self._policy.ongoing):
            return
        label = f"state/{run.here}"
        run.gather_available(label, own, seconds=0)
        with run.meeting("state"):
            self._act(
                run.gather_available(label, own, seconds=0) if run.is_alone else run.gather("the state", lambda: own)
            )

    def _look(self) -> Evidence:
        watcher, step = self._watcher, self._watcher.step
        # Within an accumulation window, or in a signal handler while the step is judged, buffers can still be put back.
        # The step's flags stay raised, so it fails when it is due.
        is_open = step is not None and (not step.decided or self._run.progress.phase in ("optimizer", "diagnosis"))
        if step is not None and is_open and self._policy.action != "warn" and (found := watcher.buffers.damage()):
            step.repaired_buffers |= found
            watcher.buffers.restore()
        evidence = examine_state(self._run, watcher)
        self._policy.checkpoints.in_doubt |= bool(evidence.buffers_outside.keys() - self._outside)
        self._outside = set(evidence.buffers_outside)
        return evidence

    def _act(self, evidence: dict[int, Evidence]) -> None:
        policy, step, finding = self._policy, self._watcher.step, judge_state(evidence)
        policy.checkpoints.damaged = finding is not None
        if finding is None:
            return
        if policy.action != "warn":
            policy.damaged(step if step is not None and not step.decided else None, finding.incident)
        elif policy.ongoing is None:
            policy.let_through(finding.incident, self._run.progress.step)

    def close(self, error: BaseException | None) -> None:
        checkpoints = self._policy.checkpoints
        checkpoints.close()
        if error is None:
            checkpoints.damaged = False  # what the user saves after the run is up to them
        elif not self._run.sharded:
            with self._run.errors.tolerated("examine the model's state"):
                checkpoints.damaged |= self._look().shows_damage
