"""Decides on each update, and acts on every finding."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from types import GeneratorType

from lightning_nanwatch.capture.events import FindingsDue, TableArrived, UpdateAllowed, UpdateQueued
from lightning_nanwatch.capture.recorder import Recorder
from lightning_nanwatch.capture.update import APPLY, SKIP, Action, Decision, Update
from lightning_nanwatch.engine.check import Check, Guard
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.engine.last_checkpoint import leave_checkpoint
from lightning_nanwatch.engine.policy import Policy
from lightning_nanwatch.engine.rollback import Rollback
from lightning_nanwatch.engine.rows import Rows
from lightning_nanwatch.records.finding import Finding, Harm, findings
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.internal_errors import DeviceLostError


class Engine:
    """``decide`` is the only way in for an update. Findings that come with other events go to ``respond``."""

    def __init__(self, context: Context, checks: Sequence[Check], recorder: Recorder | None) -> None:
        self._context = context
        self._group = context.group
        self._responder = context.responder
        self._guard = next((check for check in checks if isinstance(check, Guard)), None)
        self._judges = [check for check in checks if type(check).judge is not Check.judge]
        self._has_work = False
        self._rollback = None
        if recorder is not None:
            self._recorder = recorder
            self.rows = Rows(context, recorder, checks)
            if any(check.response and check.response.action is Action.ROLL_BACK for check in checks):
                self._rollback = Rollback(context)
        self._policy = Policy(context.options, self._group, self._rollback)

    def decide(self, update: Update) -> Decision:
        """Read the table, judge it, and diagnose, decide and report each finding.

        Raises:
            NanWatchError: If the decision is to stop.
        """
        update = self.rows.read(update)
        decision = SKIP if update.step.dropped else APPLY
        if update.is_shared and self._receive(update):
            decision = Decision(Action.ROLL_BACK)
        else:
            for check in self._judges_of(update):
                if not (verdict := self._judge(check, update)).applies:
                    decision = verdict
                    break
        if decision.applies:
            self._note_passed(update)
        if update.is_shared:
            self._group.end_round()
        return decision

    def catch_up(self) -> None:
        """Let the checks do what they have put off since the last table."""
        if self._has_work:
            self._has_work = False
            self._context.events.emit(UpdateQueued())

    def _receive(self, update: Update) -> bool:
        """Act on what other ranks have put into the table, and return whether that has rolled this step back."""
        self._group.mailbox.collect_replies()
        if update.table.high("stop"):
            self.stop_on_pending(update)
        self._has_work = True
        self._context.events.emit(TableArrived(update.step, update.table, update.local))
        if self._rollback is None or not (update.table.high("rolled_back") and self._rollback.follow()):
            return False
        self._recorder.drop(update.step, restores_buffers=False)
        return True

    def _judges_of(self, update: Update) -> Iterator[Check]:
        """Yield the guard, and then the other checks if all ranks are reading a complete table."""
        if update.table.low("dropped") or not (update.is_shared or update.is_due):
            return
        if self._guard is not None:
            yield self._guard
        if self._is_sound(update):
            yield from self._judges

    def _is_sound(self, update: Update) -> bool:
        has_open_failure = self._guard is not None and self._guard.has_open_failure
        is_complete = not (update.table.high("unmeasured") or update.table.high("dropped"))
        return update.is_shared and is_complete and not has_open_failure

    def _judge(self, check: Check, update: Update) -> Decision:
        try:
            guard = self._guard
            found = guard.judge_update(update) if guard and check is guard else check.judge(update.step, update.table)
            decision = self.respond(check, found, update)
        except Exception:
            return self._fail_closed(check, update)
        if check.response is not None and (update.is_due or check is not self._guard):
            self._policy.budget(check.response, update).note(skipped=not decision.applies)
        return decision

    def _note_passed(self, update: Update) -> None:
        if self._is_sound(update) and update.table.finite("grad_norm"):
            if self._rollback is not None and update.table.high("step_begins"):
                self._rollback.step_passed()
            if not update.is_due:
                update.step.forget_measurements()
        if update.is_due and not update.is_side:
            self._context.events.emit(UpdateAllowed(update))

    def _fail_closed(self, check: Check, update: Update) -> Decision:
        """Handle the exception that judging has raised. Without the guard's judgement, any damage stops the run."""
        if not isinstance(check, Guard):
            with self._group.errors.tolerated(f"finish {type(check).__name__}.judge"):
                raise
        else:
            with self._group.errors.tolerated(
                "judge a step", "Its gradients are checked one by one before its update."
            ):
                raise
            if update.is_due and (incident := check.last_resort(update)) is not None:
                self._drop(update)
                self._responder.abort(incident)
                return SKIP
        return SKIP if update.step.dropped else APPLY

    def respond(self, check: Check, findings: Iterable[Finding], update: Update | None = None) -> Decision:
        """Diagnose, decide and report each of these findings. Return the last decision that refuses the update."""
        outcome = APPLY
        try:
            for finding in findings:
                self.catch_up()
                step = self._context.view.step if finding.is_of_step else None
                concerned = update or (Update(step) if step is not None else None)
                diagnosed = self._diagnose(check, finding, concerned)
                decision = self._policy.decide(check.response, diagnosed, concerned)
                self._report(self._carry_out(check, diagnosed, decision, concerned), diagnosed, decision)
                outcome = outcome if decision.applies else decision
        finally:
            if isinstance(findings, GeneratorType):
                findings.close()  # A stop must also end any block that the check is in, such as `group.alone()`.
        return outcome

    def stop_on_pending(self, update: Update | None = None) -> None:
        """Stop if a comparison through the mailbox has found an incident of a fatal kind. This is collective."""
        incident = self._group.first("a fatal finding", lambda: self._responder.pending_stop)
        self._responder.pending_stop = None
        self.respond(Check(self._context), findings(incident), update)

    def finish_together(self) -> None:
        """All ranks have finished their loops. This is collective."""
        if self._rollback is not None and self._group.first("a rollback", lambda: self._context.damage.awaits_rollback):
            self._rollback.follow()

    def _diagnose(self, check: Check, finding: Finding, update: Update | None) -> Finding:
        """Let the check find the cause. What is known goes to disk first, so that it survives whatever a rerun does."""
        if update is None or not finding.needs_diagnosis:
            return finding
        expected = self._policy.decide(check.response, finding, update)
        if not self._is_reported(finding, expected):
            return finding
        if expected.action is Action.STOP:
            self._responder.prepare_stop()
        self._release_earlier_findings(finding.incident)
        self._responder.first_finding(replace(finding.incident, action=expected.action.value))
        try:
            with self._group.errors.tolerated("diagnose a failure"):
                return replace(finding, incident=check.explain(finding, update.step, expected.action))
        except DeviceLostError as error:
            self._group.errors.device_is_lost = True
            lost = finding.incident.because(
                "unknown",
                f"a rerun has left the device of rank {self._group.rank} unusable ({error})",
                state="the update was not made, but the model cannot be read from that device any more",
                remedy="resume from the last checkpoint, and pass diagnose=False if this happens again",
            )
            self._responder.abort(lost)
        except BaseException:
            if not expected.applies:
                self._drop(update, finding.restores_buffers)
            raise
        return finding

    def _drop(self, update: Update, restores_buffers: bool = True) -> None:
        if not update.is_side:
            self._recorder.drop(update.step, restores_buffers)

    def _carry_out(self, check: Check, finding: Finding, decision: Decision, update: Update | None) -> Incident:
        """Drop the step or go back to a snapshot, and return the incident with what was done."""
        state = finding.state
        if decision.applies:
            is_harmful = finding.harm is not Harm.NONE
            state = f'not protected, as {check.response.option}="warn"' if check.response and is_harmful else None
        elif update is not None:
            self._drop(update, finding.restores_buffers)
        if decision.restores_snapshot and self._rollback is not None:
            state = self._rollback.perform(counts=decision.action is Action.ROLL_BACK)
        return replace(finding.incident, action=decision.action.value).with_evidence(state=state, limit=decision.limit)

    def _report(self, incident: Incident, finding: Finding, decision: Decision) -> None:
        """A decision to stop raises on every rank."""
        if not self._is_reported(finding, decision):
            return
        self._release_earlier_findings(incident)
        if decision.action is Action.STOP and self._guard is not None and not self._group.is_alone:
            self._responder.first_finding(incident)
            with self._group.errors.tolerated("leave a checkpoint"):
                incident = leave_checkpoint(self._context, incident, decision.restores_snapshot)
        self._responder.report(incident, (finding.key or incident.kind) if decision.applies else None)

    def _is_reported(self, finding: Finding, decision: Decision) -> bool:
        is_left_to_another_rank = finding.is_duplicate and decision.action is Action.SKIP
        return self._responder.wants(finding.incident.kind) and not is_left_to_another_rank

    def _release_earlier_findings(self, incident: Incident) -> None:
        """Warnings that led up to a non-finite value belong ahead of it in the log."""
        if incident.kind == "nonfinite" and incident.severity != "note" and not self._group.is_alone:
            self._group.mailbox.collect()
            self._context.events.emit(FindingsDue())
