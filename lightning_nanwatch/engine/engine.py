"""The order of a step: measure, exchange, judge, diagnose, decide and report."""

from collections.abc import Iterator
from dataclasses import replace

from torch.optim import Optimizer

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.step_row import COLUMNS, SWITCHES, row_of
from lightning_nanwatch.comm.exchange import Exchange, Row
from lightning_nanwatch.engine.check import Check, Checks, Context, Guard
from lightning_nanwatch.engine.decision import APPLY, Action, Decision
from lightning_nanwatch.engine.policy import Policy
from lightning_nanwatch.engine.rows import Arrival, Rows
from lightning_nanwatch.records.damaged_table import damaged_table
from lightning_nanwatch.records.finding import Finding
from lightning_nanwatch.records.internal_errors import DeviceLostError
from lightning_nanwatch.records.table import Table


class Engine:
    """``run_step`` is the whole of a step. The other public methods take the same path for unusual updates."""

    def __init__(self, context: Context, checks: Checks, policy: Policy) -> None:
        self._context, self._checks, self._policy = context, checks, policy
        self._group = group = context.group
        self._responder = context.responder
        context.submit, context.responder.stop_on_pending = self.respond, self.stop_on_pending
        if context.loop.stage == "fit":
            self._rows = Rows(context, checks)
            self._own_row = Exchange(COLUMNS, SWITCHES, 0, 1, group.device, context.watcher.measuring)

    def run_step(self, step: Step, at_backward: bool = False) -> Decision:
        """Judge a step with all ranks, just before its update or just after its backward pass.

        Raises:
            NanWatchError: If the decision is to stop.
        """
        row = step.sent_row or self._measure(step, at_backward)
        arrival = self._exchange(step, row)
        if arrival.invalid:
            return APPLY if at_backward else self.run_own_update(step)
        table, decision = arrival.table, self._judge_alone(step) if arrival.is_alone_in_doubt else APPLY
        for check in self._judges(step, table):
            try:
                for finding in check.judge(step, table):
                    decision = self.respond(check, finding, step)
                self._count(check, step)
            except Exception:
                self._fail_closed(check, step, table)
        self._group.end_round()
        return decision

    def send_early(self, step: Step) -> None:
        """Measure and send the row while DDP is averaging the gradients. ``run_step`` then reads the table."""
        self._rows.send_early(step, self._measure(step, at_backward=False, early=True))

    def run_own_update(self, step: Step) -> Decision:
        """Judge an update that no exchange comes just before. Only the guard sees it, with this rank's row."""
        decision, table, guard = APPLY, None, self._checks.guard
        if guard is not None:
            try:
                table = self._own_row(row_of(self._context.watcher, step))[0]
                for finding in guard.judge_own_update(step, table):
                    decision = self.respond(guard, finding, step)
                self._count(guard, step)
            except Exception:
                self._fail_closed(guard, step, table)
        return decision

    def run_side_update(self, optimizer: Optimizer) -> Decision:
        """Judge an update that is no part of the step. Only that update is left out if it fails."""
        decision, guard = APPLY, self._checks.guard
        if guard is not None and guard.response is not None:
            for finding in guard.judge_side_update(optimizer):
                decision = self.respond(guard, finding, None, optimizer)
            self._policy.budget(guard.response, None, optimizer).note(decision.action is not Action.APPLY)
        return decision

    def respond(self, check: Check, finding: Finding, step: Step | None, side: Optimizer | None = None) -> Decision:
        """Diagnose, decide and report one finding."""
        finding = finding if step is None else self._diagnose(check, finding, step)
        decision = self._policy.decide(check, finding, step, side)
        self._report(check, finding, decision, step)
        return decision

    def stop_on_pending(self, step: Step | None = None) -> None:
        """Stop if a comparison through the mailbox has found an incident of a fatal kind. This is collective."""
        incident = self._group.first("a fatal finding", lambda: self._responder.pending_stop)
        self._responder.pending_stop = None
        if incident is not None:
            self.respond(Check(self._context), Finding(incident), step)

    def _measure(self, step: Step, at_backward: bool, early: bool = False) -> Row:
        row = row_of(self._context.watcher, step, at_backward, early)
        row["stop"] = self._responder.pending_stop is not None
        self._checks.emit("measure", step, row)
        return row

    def _exchange(self, step: Step, row: Row) -> Arrival:
        """Return every rank's row. A damaged table stops the run, unless ``link_fault`` is silenced."""
        group, arrival = self._group, self._rows.exchange(step, row)
        group.progress.exchanges += 1
        step.exchanges += 1
        group.raise_if_stopped()
        if arrival.invalid:
            seen = group.gather_available("invalid rows", arrival.invalid)
            self._responder.abort(damaged_table(seen, group.world_size))
            return arrival
        group.mailbox.collect_replies()
        if arrival.table.high("stop"):
            self.stop_on_pending(step)
        step.series = int(arrival.table["optimizer"][0])
        return arrival

    def _judge_alone(self, step: Step) -> Decision:
        """Judge the update on this rank. The others have found their gradients finite, and have gone on."""
        decision, guard = APPLY, self._checks.guard
        if guard is not None:
            with self._group.alone():
                try:
                    for finding in guard.judge_averaged_gradients(step):
                        decision = self.respond(guard, finding, step)
                except Exception:
                    self._fail_closed(guard, step, None)
        return decision

    def _judges(self, step: Step, table: Table) -> Iterator[Check]:
        """Yield the checks that judge this table, for as long as the step stands."""
        was_dropped = step.dropped
        self._checks.emit("exchanged", step, table)
        if table.low("dropped") or step.dropped != was_dropped:
            return
        is_whole = not (table.high("unmeasured") or table.high("dropped"))
        for check in self._checks.overriding["judge"]:
            if is_whole or check.judges_every_table:
                yield check
                if step.suspect or step.dropped != was_dropped:
                    return

    def _diagnose(self, check: Check, finding: Finding, step: Step) -> Finding:
        """Let the check find the cause. What is known goes to disk first, so that it survives whatever a rerun does."""
        if not finding.needs_diagnosis:
            return finding
        expected = self._policy.decide(check, finding, step)
        if not self._is_reported(finding, expected):
            return finding
        self._release_earlier_findings(check)
        self._responder.first_finding(replace(finding.incident, action=expected.action.value))
        try:
            with self._group.errors.tolerated("diagnose a failure"):
                return replace(finding, incident=check.explain(finding, step, expected.action))
        except DeviceLostError as error:
            self._group.errors.device_is_lost = True
            reason = f"a rerun has left the device of rank {self._group.rank} unusable ({error})"
            state = "the update was not made, but the model cannot be read from that device any more"
            remedy = "resume from the last checkpoint, and pass diagnose=False if this happens again"
            self._responder.abort(finding.incident.with_evidence(reason=reason, state=state, remedy=remedy))
        except BaseException:
            if expected.action is not Action.APPLY:
                self._policy.drop(finding, step)
            raise
        return finding

    def _report(self, check: Check, finding: Finding, decision: Decision, step: Step | None) -> None:
        """Carry out the decision and record it. A decision to stop raises on every rank."""
        incident = self._policy.carry_out(check, finding, decision, step)
        if not self._is_reported(finding, decision):
            return
        self._release_earlier_findings(check)
        if decision.action is Action.STOP and self._checks.guard is not None and not self._group.is_alone:
            self._responder.first_finding(incident)
            with self._group.errors.tolerated("leave a checkpoint"):
                incident = self._checks.guard.before_stop(incident)
        self._responder.report(incident, (finding.key or incident.kind) if decision.action is Action.APPLY else None)

    def _is_reported(self, finding: Finding, decision: Decision) -> bool:
        is_left_to_another_rank = finding.is_duplicate and decision.action is Action.SKIP
        return self._responder.wants(finding.incident.kind) and not is_left_to_another_rank

    def _release_earlier_findings(self, check: Check) -> None:
        """Warnings that led up to a non-finite value belong ahead of it in the log."""
        if check is self._checks.guard and not self._group.is_alone:
            self._group.mailbox.collect()
            self._checks.emit("release_findings")

    def _count(self, check: Check, step: Step) -> None:
        """Count the step against the check's budget of skips. The guard decides only when an update is due."""
        if check.response is not None and (step.is_due or check is not self._checks.guard):
            self._policy.budget(check.response, step).note(step.dropped)

    def _fail_closed(self, check: Check, step: Step, table: Table | None) -> None:
        """Handle the exception that judging has raised. Without the guard's judgement, any damage stops the run."""
        if not isinstance(check, Guard):
            with self._group.errors.tolerated(f"finish {type(check).__name__}.judge"):
                raise
            return
        with self._group.errors.tolerated("judge a step", "Its gradients are checked one by one before its update."):
            raise
        if step.is_due and (incident := check.last_resort(step, table)) is not None:
            self._context.watcher.drop(step)
            self._responder.abort(incident)
