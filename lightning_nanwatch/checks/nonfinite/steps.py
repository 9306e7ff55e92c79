"""From a table to a finding.

A cheap check comes first: each step checks only norms. A norm can overflow while every value is finite, so after a bad
norm each rank checks its tensors exactly.
"""

from collections.abc import Generator, Iterator
from dataclasses import replace

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.update import Action, Update
from lightning_nanwatch.checks.nonfinite import scaler
from lightning_nanwatch.checks.nonfinite.examination import Examination
from lightning_nanwatch.checks.nonfinite.examine import examine_plainly, examine_step
from lightning_nanwatch.checks.nonfinite.judge import Failure, from_table, judge_step
from lightning_nanwatch.checks.nonfinite.spoiled import Spoiled, SpoiledBuffers
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.finding import Finding, Harm
from lightning_nanwatch.records.table import Table

_NORMS = ("loss", "grad_norm", "other_norms", "buffers", "weights")


def is_clean(table: Table) -> bool:
    """Whether the table proves that nothing was wrong as the backward pass ended."""
    return table.finite(*_NORMS) and not table.high("unmeasured")


def harmful(context: Context, action: Action, failure: Failure, step_number: int) -> Failure:
    """Prepare for the engine to act on a failure that damages the model, or has already done so."""
    failure = replace(failure, incident=failure.incident.with_evidence(buffer=context.damage.bad_from_start))
    if action is Action.APPLY:
        if context.group.is_alone:
            return replace(failure, key=("damage", 0))
        context.damage.ongoing = ("damage", step_number)
        return replace(failure, key=context.damage.ongoing)
    if failure.harm is Harm.STATE:
        # After a rollback the state is sound again. It is checked once more if the run stops all the same.
        context.damage.is_in_state = action is not Action.ROLL_BACK
        advice = '; on_nonfinite="rollback" can undo this, a skip cannot' if context.loop.support.can_undo else ""
        return replace(failure, state=f"damaged, so no checkpoint was written from it{advice}")
    return failure


def _only_overflows(examined: Examination) -> bool:
    return not (examined.loss or examined.buffers or examined.buffers_before or examined.parameters)


class StepJudge:
    """The ranks that are present call each method together, with the same table."""

    def __init__(self, context: Context, action: Action) -> None:
        self._context = context
        self._group = context.group
        self._view = context.view
        self._action = action
        self.spoiled = SpoiledBuffers(context)

    def judge(self, update: Update) -> Iterator[Finding]:
        """Judge an update that is due, and is not known to be sound."""
        ongoing = self._context.damage.ongoing
        if self.is_overflow(update):
            yield from self._overflow(update)
        elif not (ongoing and self._context.responder.has_seen(ongoing)):
            failure = yield from self.examine(update)
            yield from self.findings(update.step, failure)

    def is_overflow(self, update: Update) -> bool:
        if not update.scaler_follows:
            return False
        return scaler.is_ordinary_overflow(
            update.table, bool(self._view.tap.comm_hook), self._view.loop.support.sharded
        )

    def examine(self, update: Update) -> Generator[Finding, None, Failure | None]:
        """Check each rank's tensors exactly, and return None for a false alarm. It yields notes on spoiled buffers."""
        group = self._group
        table = update.table

        def look() -> Examination:
            with group.errors.tolerated("examine a step in full", "Its gradients are checked one by one."):
                return examine_step(self._view, update)
            return examine_plainly(self._view, update)

        def decide(examined: dict[int, Examination]) -> tuple[Failure | None, Spoiled] | None:
            if len(examined) < len(group.present):
                return None  # A check that has failed is no proof of a false alarm.
            is_sound = not any(each.shows_damage or each.loss for each in examined.values())
            if self._view.loop.style.is_observed and not any(each.shows_damage for each in examined.values()):
                # A script that has cleaned or cleared such gradients has seen to the failure itself.
                is_sound |= any(flag.place == "backward" for each in examined.values() for flag in each.flags)
            # A spoiled buffer or a new mask may be all that keeps this from being an ordinary overflow.
            if update.scaler_follows and not table.finite("buffers", "weights"):
                is_sound |= all(map(_only_overflows, examined.values()))
            return None if is_sound else judge_step(examined, update.scaler_follows), Spoiled.of(examined)

        if (judged := group.agree("the failed step", look, decide)) is None:
            return from_table(table, list(range(group.world_size)) if update.is_shared else group.present)
        failure, spoiled = judged
        has_failed = failure is not None and failure.harm is not Harm.NONE
        yield from self.spoiled.excuse(update.step, spoiled, has_failed)
        largest = float((table["grad_norm"] * table["scale"].clip(min=1)).max())
        return failure and replace(failure, largest_norm=largest)

    def findings(self, step: Step, failure: Failure | None) -> Iterator[Finding]:
        """Yield what ``examine`` has found, unless it is a warning that has been given before."""
        if failure is None:
            return
        if failure.harm is Harm.NONE:
            key = (failure.incident.summary, *failure.incident.ranks[:8])
            if not self._context.responder.has_seen(key):
                yield replace(failure, key=key, needs_diagnosis=True)
        else:
            state = failure.state or self._state_before(step)
            failure = replace(failure, state=state, needs_diagnosis=True, is_of_step=True)
            yield harmful(self._context, self._action, failure, step.number)

    def _overflow(self, update: Update) -> Iterator[Finding]:
        """The ``GradScaler`` leaves out this update itself, which is a fault only if its scale has become too small."""
        tally = self._context.tally
        tally.overflows += 1
        scale = float(update.table["scale"][0]) or scaler.SUSPECT_SCALE  # That of the user's own scaler is not known.
        if scale >= scaler.SUSPECT_SCALE:
            return
        stops = scale < scaler.HOPELESS_SCALE and self._action is not Action.APPLY
        if (stops or not self._context.responder.has_seen("scale")) and (failure := (yield from self.examine(update))):
            incident = scaler.collapsing(failure.incident, scale, tally.overflows, stops)
            yield replace(failure, incident=incident, key="scale", harm=Harm.NONE, needs_diagnosis=True)

    def _state_before(self, step: Step) -> str:
        if step.moved_midway:
            return "weights are finite, but part of the way through this step's update"
        if step.number == self._view.updates.last_step:  # This optimizer's steps are not counted in global_step.
            return "weights are as after the last update, buffers as before this batch"
        if step.number == 0:
            return "weights and buffers are as at the start"
        if step.updates:
            return f"weights are as after step {step.number - 1}, buffers as before this batch"
        return f"weights and buffers are as after step {step.number - 1}"
