"""From a table to a finding.

A cheap check comes first: each step checks only norms. A norm can overflow while every value is finite, so after a bad
norm each rank checks its tensors exactly.
"""

from collections.abc import Hashable, Iterator
from dataclasses import replace

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.step_row import AT_BACKWARD
from lightning_nanwatch.checks.nonfinite import scaler
from lightning_nanwatch.checks.nonfinite.examination import Examination
from lightning_nanwatch.checks.nonfinite.examine import examine_plainly, examine_step
from lightning_nanwatch.checks.nonfinite.judge import Failure, from_table, judge_step
from lightning_nanwatch.checks.nonfinite.spoiled import Spoiled, SpoiledBuffers
from lightning_nanwatch.engine.check import Context
from lightning_nanwatch.engine.decision import Action
from lightning_nanwatch.engine.loop import Checkpoints
from lightning_nanwatch.records.finding import Finding, Harm
from lightning_nanwatch.records.table import Table

NORMS = ("loss", "reduced_norm", "buffers", "weights")


def _only_overflows(examined: Examination) -> bool:
    return not (examined.loss or examined.buffers or examined.buffers_before or examined.parameters)


class StepJudge:
    """The ranks that are present call each method together, with the same table."""

    def __init__(self, context: Context, action: Action, checkpoints: Checkpoints) -> None:
        self._group, self._watcher, self._responder = context.group, context.watcher, context.responder
        self._support = context.loop.support
        self._tally, self.action, self.checkpoints = context.settings.tally, action, checkpoints
        #: In a run that only warns, this is the key of the finding whose damage is still there.
        self.ongoing: Hashable = None
        self.spoiled = SpoiledBuffers(context)

    def judge(self, step: Step, table: Table) -> Iterator[Finding]:
        """Judge an update that is due."""
        if not self.is_clean(table):
            step.sound = table.finite("reduced_norm")
            if self.is_overflow(table):
                yield from self._overflow(step, table)
            elif not (self.ongoing and self._responder.has_seen(self.ongoing)):
                yield from self.findings(step, self.examine(step, table))
        self.step_decided(step)

    def step_decided(self, step: Step) -> None:
        self.checkpoints.step_decided(passed=step.sound and not step.dropped)

    def is_clean(self, table: Table) -> bool:
        """Return whether the table proves that nothing is wrong. If it does, any earlier damage has gone."""
        if table.high("unmeasured") or not table.finite(*NORMS, *filter(table.columns.__contains__, AT_BACKWARD)):
            return False
        self._responder.forget(self.ongoing)
        self.ongoing = None
        return True

    def is_overflow(self, table: Table) -> bool:
        if table.high("unmeasured"):
            return False
        return scaler.is_ordinary_overflow(table, bool(self._watcher.tap.comm_hook), self._support.sharded)

    def examine(self, step: Step, table: Table) -> Failure | None:
        """Check each rank's tensors exactly, and return None for a false alarm. A check that fails is no such proof."""
        group = self._group

        def look() -> Examination:
            with group.errors.tolerated("examine a step in full", "Its gradients are checked one by one."):
                return examine_step(self._watcher, step)
            return examine_plainly(self._watcher, step)

        def decide(examined: dict[int, Examination]) -> tuple[Failure | None, Spoiled] | None:
            if len(examined) < len(group.present):
                return None
            is_scaled = bool(table["scale"].any())
            is_sound = not any(each.shows_damage or each.loss for each in examined.values())
            # A spoiled buffer may be all that keeps this from being an ordinary overflow.
            is_sound |= is_scaled and not table.finite("buffers") and all(map(_only_overflows, examined.values()))
            return None if is_sound else judge_step(examined, is_scaled), Spoiled.of(examined)

        if (judged := group.agree("the failed step", look, decide)) is None:
            return from_table(table, group.present)
        failure, spoiled = judged
        self.spoiled.excuse(step, spoiled, has_failed=failure is not None and failure.harm is not Harm.NONE)
        largest = float((table["grad_norm"] * table["scale"].clip(min=1)).max())
        return failure and replace(failure, largest_norm=largest)

    def findings(self, step: Step, failure: Failure | None) -> Iterator[Finding]:
        """Yield what ``examine`` has found, unless it is a warning that has been given before."""
        if failure is None:
            step.sound = True
        elif failure.harm is Harm.NONE:
            key = (failure.incident.summary, *failure.incident.ranks[:8])
            if not self._responder.has_seen(key):
                yield replace(failure, key=key, needs_diagnosis=True)
        else:
            if self.action is not Action.APPLY:
                self.checkpoints.step_decided(passed=False)
            state = failure.state or self._state_before(step)
            yield self.harmful(replace(failure, state=state, needs_diagnosis=True), step.number)

    def harmful(self, failure: Failure, step_number: int) -> Failure:
        """Prepare for the engine to act on a failure that damages the model, or has already done so."""
        if self.action is Action.APPLY:
            key = ("damage", 0 if self._group.is_alone else step_number)
            self.ongoing = self.ongoing if self._group.is_alone else key
            return replace(failure, key=key)
        if failure.harm is Harm.STATE:
            # After a rollback the state is sound again. It is checked once more if the run stops all the same.
            self.checkpoints.damaged = self.action is not Action.ROLL_BACK
            advice = '; on_nonfinite="rollback" can undo this, a skip cannot' if self._support.can_undo else ""
            return replace(failure, state=f"damaged, so no checkpoint was written from it{advice}")
        return failure

    def _overflow(self, step: Step, table: Table) -> Iterator[Finding]:
        """The ``GradScaler`` leaves out this update itself, which is a fault only if its scale has become too small."""
        self._tally.overflows += 1
        if (scale := float(table["scale"][0])) >= scaler.SUSPECT_SCALE:
            return
        stops = scale < scaler.HOPELESS_SCALE and self.action is not Action.APPLY
        if (stops or not self._responder.has_seen("scale")) and (failure := self.examine(step, table)):
            incident = scaler.collapsing(failure.incident, scale, self._tally.overflows, stops)
            yield replace(failure, incident=incident, key="scale", harm=Harm.NONE, needs_diagnosis=True)

    def _state_before(self, step: Step) -> str:
        if step.moved_midway:
            return "weights are finite, but part of the way through this step's update"
        if step.number == self._watcher.last_updated_step:  # This optimizer's steps are not counted in global_step.
            return "weights are as after the last update, buffers as before this batch"
        if step.number == 0:
            return "weights and buffers are as at the start"
        if step.updates:
            return f"weights are as after step {step.number - 1}, buffers as before this batch"
        return f"weights and buffers are as after step {step.number - 1}"
