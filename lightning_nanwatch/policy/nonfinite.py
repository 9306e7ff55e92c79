"""Acting on a NaN or an Inf. All ranks run this in step, on the same table and the same evidence."""

from dataclasses import dataclass, replace
from functools import partial

from lightning_nanwatch.checks import scaler
from lightning_nanwatch.checks.nonfinite import Finding, from_table, judge_moments, judge_state, judge_step
from lightning_nanwatch.policy.checkpoints import CheckpointGuard
from lightning_nanwatch.policy.inquest import DiagnosisSettings, Inquest
from lightning_nanwatch.policy.responder import Responder
from lightning_nanwatch.policy.rollback import Rollback, RollbackSettings
from lightning_nanwatch.policy.skips import SkipBudget
from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.table import Table
from lightning_nanwatch.records.tally import Tally
from lightning_nanwatch.runtime.examine import examine_state, examine_step, overflowed_moments
from lightning_nanwatch.runtime.patches import Patches
from lightning_nanwatch.runtime.run import Run
from lightning_nanwatch.runtime.step import Step
from lightning_nanwatch.runtime.step_watcher import StepWatcher

ACTIONS = ("raise", "skip", "rollback", "warn")
FLAGS = ("loss", "reduced_norm", "buffers", "weights")


@dataclass(frozen=True)
class GuardSettings:
    on_nonfinite: str
    max_consecutive_skips: int
    max_skip_share: float
    diagnosis: DiagnosisSettings
    rollback: RollbackSettings
    checkpoint_on_stop: bool


def _with(incident: Incident, action: str, **details: str) -> Incident:
    return replace(incident, action=action, details=incident.details | details)


class NonfinitePolicy:
    def __init__(
        self,
        run: Run,
        watcher: StepWatcher,
        responder: Responder,
        settings: GuardSettings,
        tally: Tally,
        lasting: Patches,
    ) -> None:
        self._run, self._watcher, self._responder = run, watcher, responder
        self.action = "raise" if "nonfinite" in responder.rules.fatal else run.support.action(settings.on_nonfinite)
        self.rollback: Rollback | None = None  # given if the action calls for it
        self.skips = SkipBudget(settings.max_consecutive_skips, settings.max_skip_share, tally)
        self.checkpoints = CheckpointGuard(run, lasting, self.check_state)
        self._inquest = Inquest(run, watcher, responder, settings.diagnosis)
        self._tally = tally
        self._ongoing: tuple[str, int] | None = None  # under "warn", the incident whose damage is still there

    def judge(self, step: Step, table: Table) -> None:
        """Decide on an optimizer step: let it go ahead, drop it, or raise."""
        if table.finite(*FLAGS):
            self._responder.forget(self._ongoing)
            self._ongoing = None
        else:
            step.sound = table.finite("reduced_norm")
            if scaler.is_ordinary_overflow(table, bool(self._watcher.tap.comm_hook)):
                self._overflow(step, table)
            elif not (self._ongoing and self._responder.has_seen(self._ongoing)):
                self._failure(step, table, self._examine(step, table))
        self.skips.note(step.dropped)

    def _examine(self, step: Step, table: Table) -> Finding | None:
        """None for a false alarm. An examination that fails does not let the step through."""

        def decide(evidence: dict[int, Evidence]) -> list[Finding | None]:
            return [judge_step(evidence, bool(table["scale"].any()))] if len(evidence) == table.world_size else []

        judged = self._run.agree("the failed step", partial(examine_step, self._run, self._watcher, step), decide)
        return judged[0] if judged else from_table(table)

    def _diagnose(self, step: Step, table: Table, finding: Finding, action: str) -> Incident:
        """The first finding goes to disk first, so that it survives whatever the reruns do."""
        if not self._responder.wants("nonfinite"):
            return finding.incident
        self._responder.first_finding(replace(finding.incident, action=action))
        with self._run.failures.tolerated("diagnose a failure"):
            return self._inquest.hold(step, table, finding, final=action == "raise")
        return finding.incident

    def _overflow(self, step: Step, table: Table) -> None:
        self._tally.overflows += 1
        scale = float(table["scale"][0])
        if scale >= scaler.SUSPECT_SCALE:
            return
        stop = scale < scaler.HOPELESS_SCALE and self.action != "warn"
        if (not stop and self._responder.has_seen("scale")) or not (finding := self._examine(step, table)):
            return
        action = "raise" if stop else "warn"
        found = f"gradients overflow even at a loss scale of {scale:g}, after {self._tally.overflows} overflows in all"
        incident = _with(replace(finding.incident, summary="Collapsing loss scale"), action, Scale=found)
        incident = self._diagnose(step, table, replace(finding, incident=incident), action)
        self._responder.report(replace(incident, severity="error" if stop else "warning"), None if stop else "scale")

    def _failure(self, step: Step, table: Table, finding: Finding | None) -> None:
        if finding is None:
            step.sound = True
        elif finding.incident.severity == "warning":
            key = (finding.incident.summary, *finding.incident.ranks[:8])
            if not self._responder.has_seen(key):
                self._responder.report(self._diagnose(step, table, finding, "warn"), key)
        elif self.action == "warn":
            self._let_through(self._diagnose(step, table, finding, "warn"), step.number)
        else:
            self._drop(step, table, finding)

    def _let_through(self, incident: Incident, number: int) -> None:
        self._ongoing = ("damage", number)
        self._responder.report(_with(incident, "warn", State='not protected, as on_nonfinite="warn"'), self._ongoing)

    def _drop(self, step: Step, table: Table, finding: Finding) -> None:
        refusal = self.skips.refusal() or (step.moved_midway and "this optimizer moves weights between evaluations")
        action = "skip" if self.action != "raise" and finding.skippable and not refusal else "raise"
        action = "rollback" if action == "raise" and self.rollback is not None else action
        step.dropped = True
        try:
            incident = self._diagnose(step, table, finding, action)
        finally:
            if finding.incident.cause != "state" or not finding.skippable:
                self._watcher.drop(step)
        if self.rollback is not None and incident.cause in ("device", "link"):
            action, refusal = "raise", f"a faulty {incident.cause} would only fail again"
        if action == "rollback" or not finding.skippable:
            return self._damaged(step, incident)
        details = {"State": self._state_before(step)}
        if self.action == "raise":
            if incident.cause not in ("device", "link") and "Weights" not in incident.details:
                details["Next"] = f'{incident.details.get("Next", "fix the cause")}, or pass on_nonfinite="skip"'
        elif refusal:
            details["Limit"] = f"not skipped: {refusal}"
        self._responder.report(_with(incident, action, **details))

    def _state_before(self, step: Step) -> str:
        if step.moved_midway:
            return "weights are finite, but part of the way through this step's update"
        if step.number == 0:
            return "weights and buffers are as at the start"
        if step.updates:
            return f"weights are as after step {step.number - 1}, buffers as before this batch"
        return f"weights and buffers are as after step {step.number - 1}"

    def _damaged(self, step: Step | None, incident: Incident) -> None:
        if self.rollback is not None:
            self.checkpoints.damaged = False  # looked at again if the run stops
            return self.rollback.perform(step, incident)
        self.checkpoints.damaged = True
        state = 'damaged, so no checkpoint was written from it; on_nonfinite="rollback" can undo this, a skip cannot'
        self._responder.report(_with(incident, "raise", State=state))

    def check_state(self) -> None:
        """Collective. Looks at the weights and buffers between steps, before anything relies on them."""
        run, step = self._run, self._watcher.step
        if step is not None and not step.decided and self.action != "warn":
            self._repair_buffers(step)
        finding = run.agree("the model's state", partial(examine_state, run, self._watcher), judge_state)
        self.checkpoints.damaged = finding is not None
        if finding is None:
            if incident := run.agree("the optimizers' state", partial(overflowed_moments, run), judge_moments):
                self._responder.report(incident, key="moments")
            return
        if self.action != "warn":
            self._damaged(step if step is not None and not step.decided else None, finding.incident)
        elif self._ongoing is None:
            self._let_through(finding.incident, run.progress.step)

    def _repair_buffers(self, step: Step) -> None:
        """Part of the way through an accumulation window. Its flags stay raised, so the step fails when it is due."""
        with self._run.failures.tolerated("restore buffers"):
            if damage := self._watcher.buffers.damage():
                step.repaired_buffers |= damage
                self._watcher.buffers.restore()

    def close(self, error: BaseException | None) -> None:
        self.checkpoints.running = False
        if error is None:
            self.checkpoints.damaged = False  # what the user saves after the run is up to them
        elif not self._run.sharded:
            with self._run.failures.tolerated("examine the model's state"):
                state = examine_state(self._run, self._watcher)
                self.checkpoints.damaged |= bool(state.parameters or state.buffers)
