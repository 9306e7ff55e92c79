"""Checking the weights and buffers between steps, before a validation or a checkpoint relies on them.

Each rank checks its own, and a sound rank goes straight on. Only a rank that finds damage looks for the others.
"""

from functools import partial

from lightning_nanwatch.checks.nonfinite.examination import Examination
from lightning_nanwatch.checks.nonfinite.examine import examine_state, overflowed_moments
from lightning_nanwatch.checks.nonfinite.judge import judge_moments, judge_state
from lightning_nanwatch.checks.nonfinite.steps import StepJudge
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.engine.decision import Action


class StateJudge:
    def __init__(self, check: Check, steps: StepJudge) -> None:
        self._check, self._group, self._watcher, self._steps = check, check.group, check.context.watcher, steps
        self._post_moments = check.responder.topic("the optimizers' state", judge_moments, lambda _: "moments")

    def before_checkpoint(self) -> None:
        if not self._check.loop.support.sharded:
            return self.check()
        # Ranks that hold shards save together, so they also decide together.
        self._submit(self._group.gather("the model's state", self._look))
        self._group.end_round()

    def between_loops(self) -> None:
        self.check()
        self._post_moments(partial(overflowed_moments, self._check.loop))
        self._steps.spoiled.post()

    def loop_end(self) -> None:
        self._steps.spoiled.excuse_alone(self._watcher.buffers.spoiled(between_steps=True))
        self._steps.spoiled.post()

    def check(self) -> None:
        group, steps, own = self._group, self._steps, None
        with group.errors.tolerated("examine the model's state", "It is checked again at the next step."):
            own = self._look()
        if own is None:
            return
        steps.checkpoints.damaged = own.shows_damage
        if not own.shows_damage or steps.ongoing:
            return
        available = partial(group.gather_available, f"state/{group.progress.point}", own, seconds=0)
        available()  # This posts the examined, in case not all ranks come.
        with group.together_if_possible("state"):
            self._submit(available() if group.is_alone else group.gather("the state", lambda: own))

    def _look(self) -> Examination:
        watcher, step = self._watcher, self._watcher.step
        # Within an accumulation window, or in a signal handler while the step is judged, buffers can still be put back.
        # The step's norms stay non-finite, so it fails when it is due.
        is_open = step is not None and (not step.decided or self._group.progress.phase in ("optimizer", "diagnosis"))
        if step and is_open and self._steps.action is not Action.APPLY and (found := watcher.buffers.damage()):
            step.repaired_buffers |= found
            watcher.buffers.restore()
        watcher.buffers.watch_repaired()
        examined = examine_state(watcher)
        if not is_open:  # Otherwise the step's own examination does so, and still has the batch.
            self._steps.spoiled.excuse_alone(examined.spoiled)
        self._steps.checkpoints.note_spoiled({*examined.spoiled, *watcher.buffers.excused})
        return examined

    def _submit(self, examined: dict[int, Examination]) -> None:
        steps, step, failure = self._steps, self._watcher.step, judge_state(examined)
        steps.checkpoints.damaged = failure is not None
        if failure is not None and not steps.ongoing:
            is_undone = steps.action is Action.ROLL_BACK and step is not None and not step.decided
            self._check.submit(steps.harmful(failure, self._group.progress.step), step=step if is_undone else None)

    def close(self, error: BaseException | None) -> None:
        checkpoints = self._steps.checkpoints
        checkpoints.close()
        if error is None:
            checkpoints.damaged = False  # What the user saves after the run is up to them.
        elif self._group.errors.device_is_lost:
            checkpoints.damaged = True
        elif not self._check.loop.support.sharded:
            with self._group.errors.tolerated("examine the model's state"):
                checkpoints.damaged |= self._look().shows_damage
