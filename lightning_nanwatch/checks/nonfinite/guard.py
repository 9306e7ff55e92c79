"""The check that sees every update. It passes each of the engine's calls to the part that handles it."""

from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.checks.nonfinite.diagnosis import Diagnosis
from lightning_nanwatch.checks.nonfinite.examine import examine_plainly
from lightning_nanwatch.checks.nonfinite.judge import Failure, unjudged_step
from lightning_nanwatch.checks.nonfinite.last_checkpoint import leave_checkpoint
from lightning_nanwatch.checks.nonfinite.settings import GuardSettings
from lightning_nanwatch.checks.nonfinite.state import StateJudge
from lightning_nanwatch.checks.nonfinite.steps import StepJudge
from lightning_nanwatch.checks.nonfinite.unseen_updates import UnseenUpdates
from lightning_nanwatch.checks.nonfinite.updates import UpdateJudge
from lightning_nanwatch.engine.check import Context, Guard
from lightning_nanwatch.engine.decision import Action, Response
from lightning_nanwatch.records.console import logger
from lightning_nanwatch.records.finding import Finding, Harm
from lightning_nanwatch.records.incident import Incident, listed
from lightning_nanwatch.records.table import Table

_UNGUARDED = "Such an update cannot be skipped, so a non-finite gradient stops the run."


class NonfiniteGuard(Guard):
    def __init__(self, context: Context, settings: GuardSettings) -> None:
        super().__init__(context)
        action, self._tally = context.action_for("nonfinite", settings.on_nonfinite), context.settings.tally
        limits = settings.max_consecutive_skips, settings.max_skip_share
        self.response = Response("on_nonfinite", action, *limits, self._tally)
        self._settings, self._watcher, self._has_started = settings, context.watcher, False
        checkpoints = self.loop.guard_checkpoints(self.group, self.responder.folder, self._before_checkpoint)
        self._steps = StepJudge(context, action, checkpoints)
        self._updates = UpdateJudge(context, self._steps)
        self._state = StateJudge(self, self._steps)
        self._diagnosis = Diagnosis(context, settings.diagnosis)
        self._unseen = UnseenUpdates(self.loop.model, self.loop.device)

    @override
    def start(self) -> None:
        self._has_started = True
        if self.group.rank == 0 and (names := self._watcher.weights.unreadable()):
            text = f"the values of {listed(names, 3)} cannot be read, so they train unguarded. The rest is checked."
            self.group.errors.warn_once("unreadable", text)
        if not (self.loop.style.has_optimizer or any(each.param_groups for each in self.loop.all_optimizers())):
            self._say_unguarded("this model has no optimizer, so any update of its weights is made by hand")

    def _say_unguarded(self, reason: str) -> None:
        if self.group.rank == 0:
            self.group.errors.warn_once("by hand", f"{reason}. {_UNGUARDED}")

    @override
    def judge(self, step: Step, table: Table) -> Iterable[Finding]:
        return self._steps.judge(step, table) if step.is_due else self._updates.judge_backward(step, table)

    @override
    def judge_own_update(self, step: Step, table: Table) -> Iterable[Finding]:
        return self._updates.judge_own(step, table)

    @override
    def judge_averaged_gradients(self, step: Step) -> Iterable[Finding]:
        return self._updates.judge_averaged(step)

    @override
    def judge_side_update(self, optimizer: Optimizer) -> Iterable[Finding]:
        return self._updates.judge_side(optimizer)

    @override
    def explain(self, finding: Finding, step: Step, action: Action) -> Incident:
        assert isinstance(finding, Failure)
        incident = self._diagnosis.explain(step, finding, action)
        incident = self._steps.spoiled.with_history(incident, has_failed=action is not Action.APPLY)
        is_software = incident.cause not in ("device", "link", "state") and not incident.evidence.weights
        can_skip = finding.harm is Harm.UPDATE and not finding.obstacle and self.loop.support.can_undo
        if self._steps.action is Action.STOP and can_skip and is_software:
            remedy = incident.evidence.remedy or "fix the cause"
            return incident.with_evidence(remedy=f'{remedy}, or pass on_nonfinite="skip"')
        return incident

    @override
    def last_resort(self, step: Step, table: Table | None) -> Incident | None:
        if self._steps.action is Action.APPLY or (table is not None and table.high("scale") and table.finite("loss")):
            return None
        with self.group.errors.tolerated("check a step's gradients", "The run is stopped."):
            if not examine_plainly(self._watcher, step).shows_damage and (table is None or table.finite("weights")):
                return None
        is_shared = table is not None and table.world_size > 1
        return unjudged_step(table, self.group.present if is_shared else [self.group.rank])

    @override
    def no_update_yet(self) -> None:
        if self._unseen.after_batch():
            self._watcher.updates_by_hand = self._watcher.exchanges_at_backward = True
            self._watcher.overlaps = False
            self._say_unguarded("this model's weights change with no call of an optimizer's `step`")
            if (step := self._watcher.step) is not None:
                step.decided = True
            self._state.check()

    @override
    def before_stop(self, incident: Incident) -> Incident:
        return leave_checkpoint(self.context, incident) if self._settings.checkpoint_on_stop else incident

    def _before_checkpoint(self) -> None:
        if self._has_started:
            self._state.before_checkpoint()

    @override
    def batch_end(self, step: Step, loss: Tensor | None) -> None:
        for finding in self._updates.undo_unguarded_update(step):
            self.submit(finding, step=step)

    @override
    def evaluation_start(self) -> None:
        if not self.group.progress.is_sanity_check:
            self.epoch_end()

    @override
    def epoch_end(self) -> None:
        if self._watcher.step is not None:
            self.batch_end(self._watcher.step, None)
        self._state.between_loops()

    @override
    def loop_end(self, deadline: float) -> None:
        self._state.loop_end()

    @override
    def close(self, error: BaseException | None) -> None:
        self._state.close(error)
        if self._tally.overflows and self.group.rank == 0:
            logger.info(f"NanWatch: the GradScaler left out {self._tally.overflows} steps on overflow.")
