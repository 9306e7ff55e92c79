"""Judging updates where the user's code chooses when to step, so that the ranks may step at different times.

There the exchange comes after the backward pass. A failure that it shows is only noted, because the user's code may yet
clean the gradients or leave out the step. Each rank then checks its own update as it comes. A rank that finds a failure
waits a few seconds for the others, and goes on with them if they come, or else alone.

The user's code may also get such gradients into the weights by a way that the pack cannot hold back, as SAM's first
step does. So the state is copied when the failure is noted, and is put back if the weights turn non-finite.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace

import numpy as np
import psutil
from torch.optim import Optimizer

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.checks.nonfinite.examine import examine_plainly, named_gradients
from lightning_nanwatch.checks.nonfinite.judge import Failure, side_update, spoiled_later
from lightning_nanwatch.checks.nonfinite.steps import NORMS, StepJudge
from lightning_nanwatch.engine.check import Context
from lightning_nanwatch.engine.decision import Action
from lightning_nanwatch.engine.snapshot import Snapshot
from lightning_nanwatch.records.finding import Finding, Harm
from lightning_nanwatch.records.table import Table
from lightning_nanwatch.replay.verdict import undiagnosed
from lightning_nanwatch.utils.tensors import nonfinite_kinds

_BY_HAND = "the weights are updated with no optimizer step, so an update cannot be left out"
_UNSEEN = "these gradients reached the weights by another way than an optimizer's `step` that reads `.grad`"
_APART = "the other ranks have not stopped at this update, so leaving it out here would make their weights differ"


@dataclass(frozen=True)
class _Pending:
    """A failure that an exchange has shown, and for which the ranks have not yet refused an update together."""

    failure: Failure
    step: Step
    exchange: int

    def seen_from(self, step: Step | None) -> Failure:
        if step is self.step:
            return self.failure
        reason = "the ranks step at different times, so the batch was gone before it could be rerun"
        return replace(self.failure, incident=undiagnosed(self.failure.incident, reason))


class UpdateJudge:
    def __init__(self, context: Context, steps: StepJudge) -> None:
        self._group, self._watcher, self._responder = context.group, context.watcher, context.responder
        self._steps = steps
        self._pending: _Pending | None = None
        self._backup: tuple[Snapshot, _Pending, int] | None = None  # It ends with the watcher's `update_times`.

    def judge_backward(self, step: Step, table: Table) -> Iterator[Finding]:
        """Judge the table of a backward pass whose update is not due yet. This is collective."""
        if (yield from self.undo_unguarded_update(step)):
            return
        steps, pending, step.suspect = self._steps, self._pending, False
        if steps.is_clean(table):
            self._pending = None
            return step.forget_measurements()
        step.sound = table.finite("reduced_norm")
        if steps.is_overflow(table) or steps.ongoing:
            return
        failure, self._pending = steps.examine(step, table), None
        if failure is None or failure.harm is Harm.NONE:
            yield from steps.findings(step, failure)
            step.forget_measurements()
        elif failure.harm is Harm.STATE or table.high("by_hand"):  # The user's code can no longer avert it.
            yield from steps.findings(step, replace(failure, obstacle=_BY_HAND))
        else:
            self._pending, step.suspect = pending or _Pending(failure, step, self._group.progress.exchanges), True
            if self._backup is None and steps.action is not Action.APPLY:
                self._back_up(self._pending)

    def _back_up(self, pending: _Pending) -> None:
        # Adam's state is twice the size of the weights, and every rank of this host makes its own copy.
        trained = (each for each in self._watcher.training.model.parameters() if each.requires_grad)
        weights = sum(each.numel() * each.element_size() for each in trained)
        with self._group.errors.tolerated("copy the weights"):
            if 4 * weights * (len(self._group.local_peers) + 1) < psutil.virtual_memory().available:
                self._backup = Snapshot(self._watcher, only_trained=True), pending, self._watcher.update_times

    def undo_unguarded_update(self, step: Step, before_update: bool = False) -> Generator[Finding, None, bool]:
        """If a failure that was noted has reached the weights all the same, put them back and return True."""
        if self._backup is None:
            return False
        snapshot, pending, update_times = self._backup
        if not self._watcher.weights.damage():
            if update_times != self._watcher.update_times and not before_update:
                self._backup = None  # An update has been judged since, and has left the weights finite.
            return False
        self._backup = self._pending = None
        snapshot.restore()
        state = "the update was made and then undone: weights and optimizer state are as before it"
        with self._group.together_if_possible("unguarded update"):
            yield from self._steps.findings(step, replace(pending.seen_from(step), obstacle=_UNSEEN, state=state))
        return True

    def judge_own(self, step: Step, table: Table) -> Iterator[Finding]:
        """Judge an update from this rank's own row."""
        if (yield from self.undo_unguarded_update(step, before_update=True)):
            return
        steps = self._steps
        # A NaN loss that the exchange found harmless has been reported, and does not concern the update.
        is_finite = table.finite(*(name for name in NORMS if name != "loss" or not step.exchanges))
        is_clean = self._pending is None and is_finite
        if is_clean and table.high("unmeasured"):
            is_clean = not examine_plainly(self._watcher, step).shows_damage
        if not is_clean and steps.ongoing:
            step.sound = is_finite
            self._responder.has_seen(steps.ongoing)
        elif not is_clean:
            with self._group.together_if_possible("update"):
                yield from (self._judge_alone if self._group.is_alone else self._judge_together)(step, table)
        steps.step_decided(step)

    def _judge_together(self, step: Step, own: Table) -> Iterator[Finding]:
        pending, self._pending, step.suspect = self._pending, None, False
        seen = self._group.gather("the rows", lambda: (own.values[0], pending is None or pending.step is step))
        table = Table(own.columns, np.stack([seen[rank][0] for rank in self._group.present]))
        if pending is None or all(is_same_step for _, is_same_step in seen.values()):
            return self._steps.judge(step, table)
        return self._steps.findings(step, self._steps.examine(step, table) and pending.seen_from(None))

    def _judge_alone(self, step: Step, table: Table) -> Iterator[Finding]:
        steps, pending = self._steps, self._pending
        step.sound = table.finite("reduced_norm")
        if pending is None and table.high("scale") and table.finite("loss", "buffers", "weights"):
            return  # The GradScaler leaves this update out.
        failure = steps.examine(step, table)
        if pending is None:
            is_apart = step.averaged and not self._watcher.steps_locally
            yield from steps.findings(step, failure and replace(failure, obstacle=_APART if is_apart else None))
        elif (failure is None or failure.harm is Harm.NONE) and pending.failure.incident.origin != "buffer":
            step.sound = True  # The user's code has cleaned the gradients.
        else:  # The first rank that refuses an update reports the failure, and the others only leave theirs out.
            is_first = self._group.claim(f"report {pending.exchange}")
            yield from steps.findings(step, replace(pending.seen_from(step), is_duplicate=not is_first))

    def judge_averaged(self, step: Step) -> Iterator[Finding]:
        """Every rank's own gradients were finite, and the averaged ones may not be on this rank."""
        if gradients := examine_plainly(self._watcher, step).gradients:
            step.sound = False
            state = "this rank has not made the update; a rank whose gradients arrived finite has made it"
            failure = spoiled_later([self._group.rank], gradients, in_reduction=True)
            yield from self._steps.findings(step, replace(failure, state=state, obstacle=_APART))

    def judge_side(self, optimizer: Optimizer) -> Iterator[Finding]:
        group, watcher = self._group, self._watcher
        if not (gradients := nonfinite_kinds(named_gradients(watcher, optimizer).items())):
            return
        is_shared = watcher.ownership.updates_shared(optimizer) and not (watcher.in_backward or watcher.steps_locally)
        waits = is_shared and self._steps.action is not Action.APPLY
        with group.together_if_possible("side update") if waits else group.alone():
            obstacle = _APART if is_shared and group.is_alone else None
            obstacle = "this optimizer steps during the backward pass" if watcher.in_backward else obstacle
            incident = side_update(type(optimizer).__name__, gradients, group.present)
            yield Finding(incident, "side update", Harm.UPDATE, "this update was not made", obstacle)
