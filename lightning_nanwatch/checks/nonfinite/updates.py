"""Deciding on each update of the weights, whether or not the other ranks make it at the same time.

In Lightning's own loop the exchange comes just before the update, and ``NonfinitePolicy`` decides from it. Where the
user's code chooses when to step, the exchange comes after the backward pass. A failure that it shows is only noted,
since that code may yet clean the gradients or leave out the step. Each rank then checks its own update as it comes. One
that finds a failure waits a few seconds for the others, and acts with them or else alone.
"""

from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from lightning_nanwatch.capture.optimizers import optimizers_of
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.step_row import COLUMNS, SWITCHES, row_of
from lightning_nanwatch.capture.step_watcher import StepWatcher
from lightning_nanwatch.checks.nonfinite.examine import examine_plainly, named_gradients
from lightning_nanwatch.checks.nonfinite.guard import FLAGS, NonfinitePolicy
from lightning_nanwatch.checks.nonfinite.judge import Finding, side_update, unjudged_step
from lightning_nanwatch.checks.nonfinite.state import StateGuard
from lightning_nanwatch.checks.nonfinite.unseen_updates import UnseenUpdates
from lightning_nanwatch.comm.exchange import Exchange
from lightning_nanwatch.comm.rank_group import Run
from lightning_nanwatch.engine.responder import Responder
from lightning_nanwatch.engine.skips import SkipBudget
from lightning_nanwatch.records.incident import listed
from lightning_nanwatch.records.table import Table
from lightning_nanwatch.replay.verdict import undiagnosed
from lightning_nanwatch.trainer import loops
from lightning_nanwatch.utils.tensors import nonfinite_kinds

_BY_HAND = "the weights are updated with no optimizer step, so an update cannot be left out"
_APART = "the other ranks have not stopped at this update, so leaving it out here would make their weights differ"
_UNGUARDED = "Such an update cannot be skipped, so a non-finite gradient stops the run."


@dataclass(frozen=True)
class _Pending:
    """A failure that an exchange has shown, and on which no update has been refused by all ranks."""

    finding: Finding
    step: Step  # this rank's, at the time
    exchange: int


class UpdateGuard:
    def __init__(
        self, run: Run, watcher: StepWatcher, responder: Responder, policy: NonfinitePolicy, state: StateGuard
    ) -> None:
        self._run, self._watcher, self._responder, self._policy, self._state = run, watcher, responder, policy, state
        self._own_table = Exchange(COLUMNS, SWITCHES, 0, 1, run.device, watcher.measuring)
        self._pending: _Pending | None = None
        self._side_skips: WeakKeyDictionary[Any, SkipBudget] = WeakKeyDictionary()
        self._unseen = UnseenUpdates(run.module, run.device)
        self._judging = run.errors.tolerated("judge a step", "Its gradients are checked one by one before its update.")

    def name_gaps(self) -> None:
        """Say at the start what cannot be guarded."""
        run = self._run
        if run.rank == 0 and (names := self._watcher.weights.unreadable()):
            text = f"the values of {listed(names, 3)} cannot be read, so they train unguarded. The rest is checked."
            run.errors.warn_once("unreadable", text)
        if not any(each.param_groups for each in optimizers_of(run.trainer)) and not loops.has_optimizer(run.trainer):
            self._say_unguarded("this model has no optimizer, so any update of its weights is made by hand")

    def _say_unguarded(self, reason: str) -> None:
        if self._run.rank == 0:
            self._run.errors.warn_once("by hand", f"{reason}. {_UNGUARDED}")

    def look_for_updates_by_hand(self) -> None:
        """Call it after each batch for as long as no optimizer has been stepped."""
        if self._unseen.after_batch():
            self._watcher.updates_by_hand = True
            self._say_unguarded("this model's weights change with no call of an optimizer's `step`")
            if (step := self._watcher.step) is not None:
                step.decided = True
            self._state.check()

    def judge_table(self, step: Step, table: Table) -> None:
        """Collective."""
        with self._judging:
            return self._policy.judge(step, table) if step.is_due else self._note_failure(step, table)
        if step.is_due:
            self._last_resort(step, table)

    def _note_failure(self, step: Step, table: Table) -> None:
        policy, pending, step.suspect = self._policy, self._pending, False
        if policy.is_clean(table):
            self._pending = None
            return step.forget_measurements()
        step.sound = table.finite("reduced_norm")
        if policy.is_overflow(table) or policy.ongoing:
            return None
        finding = policy.examine(step, table)
        if finding is None or finding.incident.severity == "warning":
            self._pending = None
            policy.act(step, table, finding)
            return step.forget_measurements()
        if not finding.skippable or table.high("by_hand"):  # the user's code can no longer avert it
            self._pending = None
            return policy.act(step, table, finding, _BY_HAND if table.high("by_hand") else None)
        self._pending, step.suspect = pending or _Pending(finding, step, self._run.progress.exchanges), True

    def judge_update(self, step: Step) -> None:
        """Decide on an update that no exchange directly precedes."""
        table = None
        with self._judging:
            table = self._own_table(row_of(self._run, self._watcher, step))[0]
            return self._judge_own(step, table)
        self._last_resort(step, table)

    def _judge_own(self, step: Step, table: Table) -> None:
        run, policy = self._run, self._policy
        # A NaN loss that the exchange found harmless has been reported, and does not concern the update.
        flags = [name for name in FLAGS if name != "loss" or not step.exchanges]
        is_finite = table.finite(*flags)
        if self._pending is None and is_finite and (not table.high("unmeasured") or self._is_exactly_finite(step)):
            return policy.note_outcome(step)
        if policy.ongoing:
            step.sound = is_finite
            return policy.note_outcome(step) if self._responder.has_seen(policy.ongoing) else None
        with run.meeting("update"):
            if run.is_alone:
                self._decide_alone(step, table)
            else:
                self._decide_together(step, table)

    def _is_exactly_finite(self, step: Step) -> bool:
        return not examine_plainly(self._run, step).shows_damage

    def _decide_together(self, step: Step, own: Table) -> None:
        pending, self._pending, step.suspect = self._pending, None, False
        seen = self._run.gather("the rows", lambda: (own.values[0], pending is None or pending.step is step))
        table = Table(own.columns, np.stack([seen[rank][0] for rank in self._run.present]))
        if pending is None or all(is_same_step for _, is_same_step in seen.values()):
            return self._policy.judge(step, table)
        finding = self._policy.examine(step, table)
        self._policy.act(step, table, finding and _without_rerun(pending.finding))
        self._policy.note_outcome(step)

    def _decide_alone(self, step: Step, table: Table) -> None:
        policy, pending, watcher = self._policy, self._pending, self._watcher
        step.sound = table.finite("reduced_norm")
        if pending is None and table.high("scale") and table.finite("loss", "buffers", "weights"):
            return policy.note_outcome(step)  # the GradScaler leaves it out
        finding = policy.examine(step, table)
        is_harmless = finding is None or finding.incident.severity == "warning"
        if pending is None:
            is_apart = step.averaged and not watcher.steps_locally
            policy.act(step, table, finding, _APART if is_apart else None)
        elif is_harmless and pending.finding.incident.origin != "buffer":
            step.sound = True  # the user's code has cleaned the gradients
        elif policy.action in ("skip", "rollback") and not (policy.skips.refusal() or self._is_first(pending)):
            watcher.drop(step)
        else:
            policy.act(step, table, pending.finding if pending.step is step else _without_rerun(pending.finding))
        policy.note_outcome(step)

    def _is_first(self, pending: _Pending) -> bool:
        """The first rank that refuses an update reports the failure, and the others only leave theirs out."""
        return self._run.claim(f"report {pending.exchange}")

    def _last_resort(self, step: Step, table: Table | None) -> None:
        """Judging has failed, so the ranks cannot be trusted to skip alike. Any damage stops the run."""
        if self._policy.action == "warn" or (table is not None and table.high("scale") and table.finite("loss")):
            return
        is_sound = False
        with self._run.errors.tolerated("check a step's gradients", "The run is stopped."):
            is_sound = not examine_plainly(self._run, step).shows_damage and (table is None or table.finite("weights"))
        if not is_sound:
            self._watcher.drop(step)
            ranks = self._run.present if table is not None and table.world_size > 1 else [self._run.rank]
            self._responder.abort(unjudged_step(table, ranks))

    def allows_side_update(self, optimizer: Any) -> bool:
        """Check an update that is apart from the step's own, such as a probe's. Only that update is left out."""
        run, watcher, policy = self._run, self._watcher, self._policy
        gradients = nonfinite_kinds(named_gradients(run, optimizer).items())
        budget = self._side_skips.setdefault(optimizer, policy.skips.fresh())
        refusal = "this optimizer steps during the backward pass" if watcher.in_backward else budget.refusal()
        budget.note(bool(gradients))
        if not gradients:
            return True
        is_shared = watcher.ownership.updates_shared(optimizer) and not (watcher.in_backward or watcher.steps_locally)
        with run.meeting("side update") if is_shared and policy.action != "warn" else run.alone():
            incident = side_update(type(optimizer).__name__, gradients, run.present)
            if policy.action == "warn":
                self._responder.report(replace(incident, action="warn"), "side update")
                return True
            refusal = refusal or (_APART if is_shared and run.is_alone else None)
            refusal = next(filter(None, run.gather("the skip limits", lambda: refusal).values()), None)
            details = {"State": "this update was not made"}
            details |= {"Limit": f"not skipped: {refusal}"} if refusal and policy.action != "raise" else {}
            action = "raise" if refusal or policy.action == "raise" else "skip"
            self._responder.report(replace(incident, action=action, details=incident.details | details))
        return False


def _without_rerun(finding: Finding) -> Finding:
    incident = undiagnosed(
        finding.incident, "the ranks step at different times, so the batch was gone before it could be rerun"
    )
    return replace(finding, incident=incident)
