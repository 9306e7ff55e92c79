"""Acting on a NaN or an Inf. The ranks that are present run this in step, on the same table and the same evidence."""

from dataclasses import dataclass, replace

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.step_watcher import StepWatcher
from lightning_nanwatch.checks.nonfinite import scaler
from lightning_nanwatch.checks.nonfinite.diagnosis import Diagnosis, DiagnosisSettings
from lightning_nanwatch.checks.nonfinite.evidence import Evidence
from lightning_nanwatch.checks.nonfinite.examine import examine_plainly, examine_step
from lightning_nanwatch.checks.nonfinite.judge import Finding, from_table, judge_step
from lightning_nanwatch.comm.rank_group import Run
from lightning_nanwatch.engine.responder import Responder
from lightning_nanwatch.engine.rollback import Rollback, RollbackSettings
from lightning_nanwatch.engine.skips import SkipBudget
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.table import Table
from lightning_nanwatch.records.tally import Tally
from lightning_nanwatch.trainer.checkpoints import CheckpointGuard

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
        checkpoints: CheckpointGuard,
    ) -> None:
        self._run, self._watcher, self._responder = run, watcher, responder
        self.action = "raise" if "nonfinite" in responder.rules.fatal else run.support.action(settings.on_nonfinite)
        self.rollback: Rollback | None = None  # given if the action calls for it
        self.skips = SkipBudget(settings.max_consecutive_skips, settings.max_skip_share, tally)
        self.checkpoints = checkpoints
        self._inquest = Diagnosis(run, watcher, responder, settings.diagnosis)
        self._tally = tally
        #: Under "warn", the key of the incident whose damage is still there.
        self.ongoing: tuple[str, int] | None = None

    def is_clean(self, table: Table) -> bool:
        """Whether the table proves that nothing is wrong. If so, earlier damage has gone."""
        if table.high("unmeasured") or not table.finite(*FLAGS, "other_norms"):
            return False
        self._responder.forget(self.ongoing)
        self.ongoing = None
        return True

    def is_overflow(self, table: Table) -> bool:
        return not table.high("unmeasured") and scaler.is_ordinary_overflow(table, bool(self._watcher.tap.comm_hook))

    def judge(self, step: Step, table: Table) -> None:
        """Collective. Decide on an update: let it go ahead, drop it, or raise."""
        if not self.is_clean(table):
            step.sound = table.finite("reduced_norm")
            if self.is_overflow(table):
                self._overflow(step, table)
            elif not (self.ongoing and self._responder.has_seen(self.ongoing)):
                self.act(step, table, self.examine(step, table))
        self.note_outcome(step)

    def note_outcome(self, step: Step) -> None:
        self.skips.note(step.dropped)
        self.checkpoints.step_decided(passed=step.sound and not step.dropped)

    def examine(self, step: Step, table: Table) -> Finding | None:
        """Collective. Check each rank's tensors exactly. None means a false alarm.

        An examination that fails does not let the step through.
        """
        run = self._run

        def look() -> Evidence:
            with run.errors.tolerated("examine a step in full", "Its gradients are checked one by one."):
                return examine_step(run, self._watcher, step)
            return examine_plainly(run, step)

        def decide(evidence: dict[int, Evidence]) -> tuple[Finding | None, dict[str, str]] | None:
            if len(evidence) < len(run.present):
                return None
            # DDP's broadcast carries such a buffer from rank 0 into the step of every other rank.
            outside = {name: kind for each in evidence.values() for name, kind in each.buffers_outside.items()}
            evidence = {rank: each.without(outside) for rank, each in evidence.items()}
            is_sound = not any(each.shows_damage or each.loss for each in evidence.values())
            return None if is_sound else judge_step(evidence, bool(table["scale"].any())), outside

        if (judged := run.agree("the failed step", look, decide)) is None:
            return from_table(table, run.present)
        self._watcher.buffers.excuse(judged[1])
        return judged[0]

    def _diagnose(self, step: Step, table: Table, finding: Finding, action: str) -> Incident:
        """The first finding goes to disk first, so that it survives whatever the reruns do."""
        if not self._responder.wants("nonfinite"):
            return finding.incident
        self._responder.first_finding(replace(finding.incident, action=action))
        with self._run.errors.tolerated("diagnose a failure"):
            return self._inquest.hold(step, table, finding, final=action == "raise")
        return finding.incident

    def _overflow(self, step: Step, table: Table) -> None:
        self._tally.overflows += 1
        scale = float(table["scale"][0])
        if scale >= scaler.SUSPECT_SCALE:
            return
        stop = scale < scaler.HOPELESS_SCALE and self.action != "warn"
        if (not stop and self._responder.has_seen("scale")) or not (finding := self.examine(step, table)):
            return
        action = "raise" if stop else "warn"
        found = f"gradients overflow even at a loss scale of {scale:g}, after {self._tally.overflows} overflows in all"
        incident = _with(replace(finding.incident, summary="Collapsing loss scale"), action, Scale=found)
        incident = self._diagnose(step, table, replace(finding, incident=incident), action)
        self._responder.report(replace(incident, severity="error" if stop else "warning"), None if stop else "scale")

    def act(self, step: Step, table: Table, finding: Finding | None, refusal: str | None = None) -> None:
        """Collective. Diagnose and report a finding, and drop the step if it is an error.

        Args:
            refusal: Why a skip would not be exact, if the caller knows of a reason.
        """
        if finding is None:
            step.sound = True
        elif finding.incident.severity == "warning":
            key = (finding.incident.summary, *finding.incident.ranks[:8])
            if not self._responder.has_seen(key):
                self._responder.report(self._diagnose(step, table, finding, "warn"), key)
        elif self.action == "warn":
            self.let_through(self._diagnose(step, table, finding, "warn"), step.number)
        else:
            self._drop(step, table, finding, refusal)

    def let_through(self, incident: Incident, number: int) -> None:
        key = ("damage", 0 if self._run.is_alone else number)
        self.ongoing = self.ongoing if self._run.is_alone else key
        self._responder.report(_with(incident, "warn", State='not protected, as on_nonfinite="warn"'), key)

    def _drop(self, step: Step, table: Table, finding: Finding, refusal: str | None) -> None:
        midway = "this optimizer moves weights between evaluations" if step.moved_midway else None
        refusals = self._run.gather("the skip limits", lambda: refusal or self.skips.refusal() or midway)
        refusal = next(filter(None, refusals.values()), None)
        self.checkpoints.step_decided(passed=False)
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
            return self.damaged(step, incident)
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
        if step.number == self._watcher.last_updated_step:  # this optimizer's steps are not counted in global_step
            return "weights are as after the last update, buffers as before this batch"
        if step.number == 0:
            return "weights and buffers are as at the start"
        if step.updates:
            return f"weights are as after step {step.number - 1}, buffers as before this batch"
        return f"weights and buffers are as after step {step.number - 1}"

    def damaged(self, step: Step | None, incident: Incident) -> None:
        """The weights or buffers are already not finite, so go back or stop."""
        if self.rollback is not None:
            self.checkpoints.damaged = False  # looked at again if the run stops
            return self.rollback.perform(step, incident)
        self.checkpoints.damaged = True
        state = 'damaged, so no checkpoint was written from it; on_nonfinite="rollback" can undo this, a skip cannot'
        self._responder.report(_with(incident, "raise", State=state))
