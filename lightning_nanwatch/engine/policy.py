"""The one policy that decides, for the findings of every check, whether to apply, skip, roll back or stop."""

from dataclasses import replace
from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.engine.check import Check, Context
from lightning_nanwatch.engine.decision import APPLY, Action, Decision, Response
from lightning_nanwatch.engine.rollback import Rollback
from lightning_nanwatch.engine.skips import SkipBudget
from lightning_nanwatch.records.finding import Finding, Harm
from lightning_nanwatch.records.incident import Incident


class Policy:
    """If a finding is about an update that is no part of the step, ``side`` is the optimizer of that update."""

    def __init__(self, context: Context, rollback: Rollback | None) -> None:
        self._context, self._rollback = context, rollback
        self._budgets: dict[tuple[str, int], SkipBudget] = {}
        self._side_budgets: WeakKeyDictionary[Optimizer, SkipBudget] = WeakKeyDictionary()

    def decide(self, check: Check, finding: Finding, step: Step | None, side: Optimizer | None = None) -> Decision:
        """Decide without changing anything. This is collective if the finding's update may be skipped."""
        decision = self._decide(check.response, finding, step, side)
        if decision.action is Action.STOP and not self._context.responder.wants(finding.incident.kind):
            return APPLY if finding.harm is Harm.NONE else replace(decision, action=Action.SKIP)
        return decision

    def _decide(
        self, response: Response | None, finding: Finding, step: Step | None, side: Optimizer | None
    ) -> Decision:
        incident = finding.incident
        if incident.action == "raise" or incident.kind in self._context.settings.rules.fatal:
            return Decision(Action.STOP)
        if response is None or finding.harm is Harm.NONE or response.action is Action.APPLY:
            return APPLY
        if response.action is Action.STOP:
            return Decision(Action.STOP)
        rollback = self._rollback if response.action is Action.ROLL_BACK and side is None else None
        limit = None
        if finding.harm is Harm.UPDATE:
            if rollback is not None and incident.cause in ("device", "link"):
                return Decision(Action.STOP, f"not skipped: a faulty {incident.cause} would only fail again")
            if (refusal := self._why_not_skip(self.budget(response, step, side), finding, step)) is None:
                return Decision(Action.SKIP)
            limit = f"not skipped: {refusal}"
        if rollback is None:
            return Decision(Action.STOP, limit)
        limit = rollback.refusal()
        return Decision(Action.STOP if limit else Action.ROLL_BACK, limit, restores_snapshot=True)

    def _why_not_skip(self, budget: SkipBudget, finding: Finding, step: Step | None) -> str | None:
        midway = "this optimizer moves weights between evaluations" if step is not None and step.moved_midway else None
        return self._context.group.first("the skip limits", lambda: finding.obstacle or budget.refusal() or midway)

    def budget(self, response: Response, step: Step | None, side: Optimizer | None = None) -> SkipBudget:
        """The budget that a skip of this update counts against."""
        limits = response.max_consecutive_skips, response.max_skip_share
        if side is not None:
            return self._side_budgets.setdefault(side, SkipBudget(*limits))
        key = response.option, step.series if step is not None and response.tally is None else 0
        if key not in self._budgets:
            self._budgets[key] = SkipBudget(*limits, response.tally)
        return self._budgets[key]

    def carry_out(self, check: Check, finding: Finding, decision: Decision, step: Step | None) -> Incident:
        """Drop the step or go back to a snapshot, and return the incident with what was done."""
        state = finding.state
        if decision.action is Action.APPLY:
            response = None if finding.harm is Harm.NONE else check.response
            state = None if response is None else f'not protected, as {response.option}="warn"'
        elif step is not None:
            self.drop(finding, step)
        if decision.restores_snapshot and self._rollback is not None:
            state = self._rollback.perform(step, counts=decision.action is Action.ROLL_BACK)
        return replace(finding.incident, action=decision.action.value).with_evidence(state=state, limit=decision.limit)

    def drop(self, finding: Finding, step: Step) -> None:
        step.dropped = True
        if finding.restores_buffers:
            self._context.watcher.drop(step)
