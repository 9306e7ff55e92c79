"""The check that judges every update.

A table that is not clean tells all ranks to examine the step together. After a clean one, each rank still checks its
own gradients. A rank that then finds a failure waits a few seconds for the others, and acts alone if they do not come.
"""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace

import numpy as np
from typing_extensions import override

from lightning_nanwatch.capture.events import (
    BatchEnded,
    EpochEnded,
    EvaluationStarted,
    Failed,
    ModelsChanged,
    RunStarted,
    UpdatedByHand,
    on_event,
)
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.update import Action, Update
from lightning_nanwatch.checks.nonfinite.diagnosis import Diagnosis
from lightning_nanwatch.checks.nonfinite.examine import examine_plainly, named_gradients
from lightning_nanwatch.checks.nonfinite.judge import Failure, from_table, side_update, unjudged_step
from lightning_nanwatch.checks.nonfinite.pending import Backup, Pending
from lightning_nanwatch.checks.nonfinite.steps import StepJudge, is_clean
from lightning_nanwatch.engine.check import Guard
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.console import logger
from lightning_nanwatch.records.finding import Finding, Harm
from lightning_nanwatch.records.incident import Incident, listed
from lightning_nanwatch.records.table import Table
from lightning_nanwatch.utils.tensors import nonfinite_kinds

_BY_HAND = "the weights are updated with no optimizer step, so an update cannot be left out"
_UNSEEN = "these gradients reached the weights by another way than an optimizer's `step` that reads `.grad`"
_APART = "the other ranks have not stopped at this update, so leaving it out here would make their weights differ"


class NonfiniteGuard(Guard):
    if_left_out = "This run is not guarded against NaN and Inf."

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.response = context.response("nonfinite", "on_nonfinite", context.tally)
        self._action = self.response.action
        self._damage = context.damage
        self._steps = StepJudge(context, self._action)
        self._diagnosis = Diagnosis(context)
        self._layers = context.layers
        self._pending: Pending | None = None
        self._backup: Backup | None = None
        if context.options.watch_layers:
            self.view.watch_layers(self.group.errors, context.patches)

    @on_event
    def _name_what_is_unguarded(self, event: RunStarted | UpdatedByHand) -> None:
        if self.group.rank != 0:
            return
        warn_once = self.group.errors.warn_once
        effect = "Such an update cannot be skipped, so a non-finite gradient stops the run."
        if isinstance(event, UpdatedByHand):
            return warn_once("by hand", f"this model's weights change with no call of an optimizer's `step`. {effect}")
        if names := self.view.weights.unreadable():
            text = f"the values of {listed(names, 3)} cannot be read, so they train unguarded. The rest is checked."
            warn_once("unreadable", text)
        if not (self.loop.style.has_optimizer or any(each.param_groups for each in self.loop.all_optimizers())):
            warn_once("by hand", f"this model has no optimizer, so any update of its weights is made by hand. {effect}")

    @on_event
    def _forget_freed_model(self, event: ModelsChanged) -> None:
        if not self.loop.has_parameters:
            self._backup = None

    @property
    @override
    def has_open_failure(self) -> bool:
        return self._pending is not None

    @override
    def judge_update(self, update: Update) -> Iterator[Finding]:
        if update.is_side:
            yield from self._judge_side(update)
        elif (yield from self._undo_unguarded_update(update.step, is_due=update.is_due)):
            return
        elif update.is_shared and not is_clean(update.table):
            yield from self._steps.judge(update) if update.is_due else self._note_failure(update)
        else:
            if update.is_shared:  # Any earlier damage has gone.
                self.responder.forget(self._damage.ongoing)
                self._damage.ongoing = None
                self._pending = None
            if update.is_due and not self._is_sound(update):
                yield from self._judge_own(update)

    def _note_failure(self, update: Update) -> Iterator[Finding]:
        """Examine a step whose update is not due yet. This is collective."""
        if self._steps.is_overflow(update) or self._damage.ongoing:
            return
        earlier = self._pending
        self._pending = None
        failure = yield from self._steps.examine(update)
        if failure is None:
            return
        if failure.harm is Harm.NONE:
            # A rank that has not stepped since still holds the loss of the earlier failure.
            if earlier is None or earlier.failure.incident.batch_idx != failure.incident.batch_idx:
                yield from self._steps.findings(update.step, failure)
        elif failure.harm is Harm.STATE or update.table.high("by_hand"):  # The user's code can no longer avert it.
            yield from self._steps.findings(update.step, replace(failure, obstacle=_BY_HAND))
        else:
            self._pending = earlier or Pending(failure, update.step, self.group.progress.exchanges)
            if self._backup is None and self._action is not Action.APPLY:
                self._backup = Backup.take(self.context, self._pending)

    def _is_sound(self, update: Update) -> bool:
        table = update.table
        if self._pending is not None or not update.step.sound:
            return False
        if update.is_shared:
            return True
        # A NaN loss that a table has found harmless has been reported, and does not concern the update.
        if not table.finite("buffers", "weights") or not (update.step.tables or table.finite("loss")):
            return False
        return not (table.high("unmeasured") and examine_plainly(self.view, update).shows_damage)

    def _judge_own(self, update: Update) -> Iterator[Finding]:
        """This rank's update is not sound, and the other ranks may not know."""
        if self._damage.ongoing:
            self.responder.has_seen(self._damage.ongoing)
        elif update.is_shared and update.scaler_follows and self.loop.support.sharded:
            self.context.tally.overflows += 1  # A sum has overflowed in this rank's shard, and the scaler tells all.
        else:
            with self.group.together_if_possible("update"):
                yield from self._judge_alone(update) if self.group.is_alone else self._judge_together(update)

    def _judge_together(self, update: Update) -> Iterator[Finding]:
        pending = self._pending
        self._pending = None
        is_same_step = pending is None or pending.step is update.step
        if not update.is_shared:
            seen = self.group.gather("the rows", lambda: (update.table.values[0], is_same_step))
            rows = np.stack([seen[rank][0] for rank in self.group.present])
            update = update._replace(table=Table(update.table.columns, rows))
            is_same_step = all(each for _, each in seen.values())
        if pending is None or is_same_step:
            yield from self._steps.judge(update)
        elif (yield from self._steps.examine(update)):
            yield from self._steps.findings(update.step, pending.seen_from(None))

    def _judge_alone(self, update: Update) -> Iterator[Finding]:
        step = update.step
        pending = self._pending
        may_be_overflow = update.scaler_follows and update.table.finite("loss", "buffers", "weights")
        if pending is None and may_be_overflow and not update.is_shared:
            return
        failure = yield from self._steps.examine(update)
        if pending is None:
            if failure is not None and step.averaged and not self.view.updates.are_local:
                state = "this rank has not made the update; a rank whose gradients are finite has made it"
                failure = replace(failure, obstacle=_APART, state=state if update.is_shared else None)
            yield from self._steps.findings(step, failure)
        elif (failure is not None and failure.harm is not Harm.NONE) or pending.failure.incident.origin == "buffer":
            # The first rank that refuses an update reports the failure, and the others only leave theirs out.
            is_first = self.group.claim(f"report {pending.exchange}")
            yield from self._steps.findings(step, replace(pending.seen_from(step), is_duplicate=not is_first))

    def _judge_side(self, update: Update) -> Iterator[Finding]:
        group = self.group
        view = self.view
        assert update.optimizer is not None
        if not (gradients := nonfinite_kinds(named_gradients(view, update.optimizer).items())):
            return
        is_in_step_with_peers = not (update.is_in_backward or view.updates.are_local)
        is_shared = is_in_step_with_peers and view.ownership.updates_shared(update.optimizer)
        waits = is_shared and self._action is not Action.APPLY
        with group.together_if_possible("side update") if waits else group.alone():
            obstacle = _APART if is_shared and group.is_alone else None
            if update.is_in_backward:
                obstacle = "this optimizer steps during the backward pass"
            incident = side_update(type(update.optimizer).__name__, gradients, group.present)
            yield Finding(incident, "side update", Harm.UPDATE, "this update was not made", obstacle)

    @on_event
    def _look_at_weights(self, event: BatchEnded | EpochEnded | EvaluationStarted) -> Iterable[Finding]:
        step = self.view.step
        return () if step is None or self._backup is None else self._undo_unguarded_update(step, is_due=False)

    @on_event
    def _explain_exit(self, event: Failed) -> Iterator[Finding]:
        """The user's code has raised after a backward pass that failed, as strict clipping does."""
        pending = self._pending
        if pending is not None and pending.step is self.view.step and isinstance(event.error, (Exception, SystemExit)):
            reason = f"the program has raised {type(event.error).__name__} before its update, so nothing was rerun"
            incident = replace(pending.failure.incident, action="raise").with_evidence(reason=reason)
            yield Finding(incident, is_duplicate=not self.group.claim(f"report {pending.exchange}"))

    def _undo_unguarded_update(self, step: Step, is_due: bool) -> Generator[Finding, None, bool]:
        """If a failure that was noted has reached the weights all the same, put them back and return True."""
        backup = self._backup
        if backup is None:
            return False
        if not self.view.weights.damage(step_has_failed=True):
            if backup.update_times != self.view.updates.times and not is_due:
                self._backup = None  # An update has been judged since, and has left the weights finite.
            return False
        self._backup = None
        self._pending = None
        backup.snapshot.restore()
        state = "the update was made and then undone: weights and optimizer state are as before it"
        with self.group.together_if_possible("unguarded update"):
            yield from self._steps.findings(
                step, replace(backup.pending.seen_from(step), obstacle=_UNSEEN, state=state)
            )
        return True

    @override
    def explain(self, finding: Finding, step: Step, action: Action) -> Incident:
        assert isinstance(finding, Failure)
        incident = self._diagnosis.explain(step, finding, action)
        incident = self._steps.spoiled.with_history(incident, has_failed=action is not Action.APPLY)
        incident = self._layers.with_lead_up(step, incident)
        is_software = incident.cause not in ("device", "link", "state") and not incident.evidence.weights
        can_skip = finding.harm is Harm.UPDATE and not finding.obstacle and self.loop.support.can_undo
        if self._action is Action.STOP and can_skip and is_software:
            remedy = incident.evidence.remedy or "fix the cause"
            return incident.with_evidence(remedy=f"{remedy}, or pass {self.loop.spell_option('on_nonfinite', 'skip')}")
        return incident

    @override
    def last_resort(self, update: Update) -> Incident | None:
        table = update.table
        if self._action is Action.APPLY or (update.scaler_follows and table.finite("loss")):
            return None
        with self.group.errors.tolerated("check a step's gradients", "The run is stopped."):
            if not examine_plainly(self.view, update).shows_damage and table.finite("weights"):
                return None
        everyone = list(range(self.group.world_size))
        return unjudged_step(from_table(table, everyone).incident.ranks if update.is_shared else [self.group.rank])

    @override
    def close(self, error: BaseException | None) -> None:
        if self.context.tally.overflows and self.group.rank == 0:
            logger.info(f"NanWatch: the GradScaler left out {self.context.tally.overflows} steps on overflow.")
