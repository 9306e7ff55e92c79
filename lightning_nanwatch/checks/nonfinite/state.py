"""Checking the weights and buffers between steps, before a validation or a checkpoint relies on them.

Each rank checks its own, and a sound rank goes straight on. Only a rank that finds damage looks for the others.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from typing_extensions import override

from lightning_nanwatch.capture.events import (
    CheckpointComing,
    EpochEnded,
    EvaluationStarted,
    LoopEnded,
    OutputSeen,
    UpdatedByHand,
    WeightsNeeded,
    on_event,
)
from lightning_nanwatch.capture.update import Action
from lightning_nanwatch.checks.nonfinite.examination import Examination
from lightning_nanwatch.checks.nonfinite.examine import examine_state, overflowed_moments
from lightning_nanwatch.checks.nonfinite.judge import judge_moments, judge_spoiled, judge_state
from lightning_nanwatch.checks.nonfinite.spoiled import note_key
from lightning_nanwatch.checks.nonfinite.steps import harmful
from lightning_nanwatch.engine.capabilities import Checkpoints
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.finding import Finding


class StateCheck(Check):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.response = context.response("nonfinite", "on_nonfinite", context.tally)
        self._action = self.response.action
        self._damage = context.damage
        self._unposted: dict[str, str] = {}  # These buffers were found to be spoiled between steps.
        self._post_buffers = self.responder.topic("the buffers", judge_spoiled, note_key)
        self._post_moments = self.responder.topic("the optimizers' state", judge_moments, lambda _: "moments")
        if (checkpoints := self.loop.find(Checkpoints)) is not None:
            checkpoints.protect(self.group, self.responder.folder, context.damage, context.events)

    @on_event
    def _before_saving(self, event: CheckpointComing | UpdatedByHand) -> Iterator[Finding]:
        if isinstance(event, CheckpointComing) and self.loop.support.sharded:
            # Ranks that hold shards save together, so they also decide together.
            yield from self._judge(self.group.gather("the model's state", self._look))
            self.group.end_round()
        else:
            yield from self._check()

    @on_event
    def _between_loops(self, event: EpochEnded | EvaluationStarted) -> Iterator[Finding]:
        if isinstance(event, EpochEnded) or not self.group.progress.is_sanity_check:
            yield from self._check()
            self._post_moments(partial(overflowed_moments, self.loop))
            self._post_spoiled()

    @on_event
    def _read_new_weights(self, event: WeightsNeeded | OutputSeen | LoopEnded) -> Iterator[Finding]:
        """These may come very often, so the weights are read only if an update has been made since."""
        is_due = not isinstance(event, OutputSeen) or event.batch_idx == 0
        if is_due and self.view.weights.are_unread and self.view.weights.damage():
            yield from self._check()

    @on_event
    def _at_the_end(self, event: LoopEnded) -> None:
        self._excuse(self.view.buffers.spoiled(between_steps=True))
        self._post_spoiled()

    def _excuse(self, spoiled: dict[str, str]) -> None:
        self.view.buffers.excuse(spoiled)
        self._unposted |= spoiled

    def _post_spoiled(self) -> None:
        found = self._unposted
        self._unposted = {}
        if "nonfinite" not in self.context.options.fatal:  # Even a note would stop such a run.
            self._post_buffers(lambda: found)

    def _check(self) -> Iterator[Finding]:
        group = self.group
        own = None
        with group.errors.tolerated("examine the model's state", "It is checked again at the next step."):
            own = self._look()
        if own is None:
            return
        self._damage.is_in_state = own.shows_damage
        if not own.shows_damage or self._damage.ongoing:
            return
        available = partial(group.gather_available, f"state/{group.progress.point}", own, seconds=0)
        available()  # This posts what was found, in case not all ranks come.
        with group.together_if_possible("state"):
            yield from self._judge(available() if group.is_alone else group.gather("the state", lambda: own))

    def _look(self) -> Examination:
        view = self.view
        step = view.step
        # Within an accumulation window, or in a signal handler while the step is judged, buffers can still be put back.
        is_open = step is not None and (not step.decided or self.group.progress.phase in ("optimizer", "diagnosis"))
        if step is not None and is_open and self._action is not Action.APPLY:
            view.repair_buffers(step)
        view.buffers.watch_repaired()
        examined = examine_state(view)
        if not is_open:  # Otherwise the step's own examination does so, and still has the batch.
            self._excuse(examined.spoiled)
        self._damage.spoiled_buffers = {*examined.spoiled, *view.buffers.excused}
        return examined

    def _judge(self, examined: dict[int, Examination]) -> Iterator[Finding]:
        step = self.view.step
        failure = judge_state(examined)
        self._damage.is_in_state = failure is not None
        if failure is not None and not self._damage.ongoing:
            is_undone = self._action is Action.ROLL_BACK and step is not None and not step.decided
            yield harmful(self.context, self._action, replace(failure, is_of_step=is_undone), self.group.progress.step)

    @override
    def close(self, error: BaseException | None) -> None:
        if error is None:
            self._damage.is_in_state = False  # What the user saves after the run is up to them.
        elif self.group.errors.device_is_lost:
            self._damage.is_in_state = True
        elif not self.loop.support.sharded:
            self._damage.is_in_state |= self._look().shows_damage
