"""The order of a step: measure, exchange, judge, diagnose, decide and report."""

import math
from collections.abc import Iterator
from dataclasses import replace

from torch.optim import Optimizer

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.step_row import AT_BACKWARD, COLUMNS, SWITCHES, row_of
from lightning_nanwatch.comm.exchange import Exchange, Row
from lightning_nanwatch.engine.check import Check, Checks, Context, Guard
from lightning_nanwatch.engine.decision import APPLY, Action, Decision
from lightning_nanwatch.engine.policy import Policy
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
        self._last_reduced_norm = 0.0
        context.submit, context.responder.stop_on_pending = self.respond, self.stop_on_pending
        if context.loop.stage == "fit":
            columns = [*COLUMNS, *(AT_BACKWARD if context.watcher.exchanges_at_backward else ())]
            columns += [column for check in checks.all for column in check.columns]
            switches = [*SWITCHES, "stop", *(switch for check in checks.all for switch in check.switches)]
            measuring = context.watcher.measuring
            self._all_rows = Exchange(columns, switches, group.rank, group.world_size, group.device, measuring)
            self._own_row = Exchange(COLUMNS, SWITCHES, 0, 1, group.device, measuring)

    def run_step(self, step: Step, at_backward: bool = False) -> Decision:
        """Judge a step with all ranks, just before its update or just after its backward pass.

        Raises:
            NanWatchError: If the decision is to stop.
        """
        decision = APPLY
        row, step.sent_row = step.sent_row, None
        is_sent, row = row is not None, row or self._measure(step, at_backward)
        table, is_damaged_here = self._exchange(step, row, is_sent)
        if table is None:
            return decision if at_backward else self.run_own_update(step)
        if is_damaged_here:
            return self._refuse_alone(step)
        for check in self._judges(step, table):
            try:
                for finding in check.judge(step, table):
                    finding = self._diagnose(check, finding, step)
                    if not finding.is_held:
                        decision = self._policy.decide(check, finding, step)
                        self._report(check, finding, decision, step)
                self._count(check, step)
            except Exception:
                self._fail_closed(check, step, table)
        self._group.end_round()
        return decision

    def send_early(self, step: Step) -> None:
        """Measure and send the row while DDP is averaging the gradients. ``run_step`` then reads the table."""
        step.sent_row = row = self._measure(step, at_backward=False, early=True)
        row["reduced_norm"] = self._last_reduced_norm
        self._all_rows.send(row)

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
        """Diagnose, decide and report, as ``run_step`` does, for a finding that does not come from an exchange."""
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

    def _exchange(self, step: Step, row: Row, is_sent: bool) -> tuple[Table | None, bool]:
        """Return every rank's row, and whether the averaged gradients are in doubt on this rank but not on all.

        A damaged table stops the run, or gives None if ``link_fault`` is silenced.
        """
        group, (table, invalid, is_damaged_here) = self._group, self._receive(step, row, is_sent)
        group.progress.exchanges += 1
        step.exchanges += 1
        group.raise_if_stopped()
        if invalid:
            self._responder.abort(damaged_table(group.gather_available("invalid rows", invalid), group.world_size))
            return None, False
        group.mailbox.collect_replies()
        if table.high("stop"):
            self.stop_on_pending(step)
        step.series = int(table["optimizer"][0])
        return table, is_damaged_here

    def _receive(self, step: Step, row: Row, is_sent: bool) -> tuple[Table, list[int], bool]:
        """An early table lacks the averaged gradients, so each rank checks its own copy of those.

        Such a table stands only if nothing is wrong. Otherwise the ranks exchange their rows again, now complete.
        """
        if is_sent:
            reduced = None
            with self._context.watcher.measuring:
                reduced = self._context.watcher.reduced_norm(step)
            table, invalid, own = self._all_rows.receive(reduced)
            own, step.unmeasured = (own, step.unmeasured) if reduced is not None else (math.nan, True)
        else:
            table, invalid, _ = self._all_rows(row)
            own = table["reduced_norm"].item(self._group.rank)
        self._last_reduced_norm = own if math.isfinite(own) else 0.0
        if invalid or not table.high("early"):
            return table, invalid, False
        is_sound = table.low("early") and table.finite(*COLUMNS) and not table.high("unmeasured")
        if is_sound and math.isfinite(own):
            return table, invalid, False
        if is_sound and not self._group.try_barrier(f"averaged gradients/{self._group.progress.point}"):
            return table, invalid, True
        table, invalid, _ = self._all_rows(row | {"early": False, "reduced_norm": own, "unmeasured": step.unmeasured})
        return table, invalid, False

    def _refuse_alone(self, step: Step) -> Decision:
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
        if not finding.is_held:
            self._release_earlier_findings(check)
            self._responder.first_finding(replace(finding.incident, action=expected.action.value))
        try:
            with self._group.errors.tolerated("diagnose a failure"):
                return replace(finding, incident=check.explain(finding, step, expected.action is Action.STOP))
        except DeviceLostError as error:
            self._group.errors.device_is_lost = True
            cause = f"unknown: a rerun has left the device of rank {self._group.rank} unusable ({error})"
            state = "the update was not made, but the model cannot be read from that device any more"
            remedy = "resume from the last checkpoint, and pass diagnose=False if this happens again"
            self._responder.abort(finding.incident.with_details(Cause=cause, State=state, Next=remedy))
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
