"""The one policy that decides, for the findings of every check, whether to apply, skip, roll back or stop."""

from dataclasses import dataclass, replace
from typing import Protocol
from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from lightning_nanwatch.capture.update import APPLY, SKIP, Action, Decision, Update
from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.records.finding import Finding, Harm
from lightning_nanwatch.records.options import Options
from lightning_nanwatch.records.tally import Tally

WINDOW = 100  # steps over which the share is taken


class SkipBudget:
    def __init__(self, in_a_row: int, share: float, tally: Tally | None = None) -> None:
        self._in_a_row = in_a_row
        self._share = share
        self._tally = tally or Tally()
        self._streak = 0

    def note(self, skipped: bool) -> None:
        self._tally.recent_skips.append(skipped)
        del self._tally.recent_skips[: 1 - WINDOW]
        self._tally.skips += skipped
        self._streak = self._streak + 1 if skipped else 0

    def refusal(self) -> str | None:
        """Why one more skip would be too many, if it would."""
        recent = self._tally.recent_skips
        if self._streak >= self._in_a_row:
            return f"{self._streak + 1} steps in a row have failed, and max_consecutive_skips is {self._in_a_row}"
        if (count := sum(recent) + 1) > self._share * WINDOW + 1e-9:
            return f"{count} of the last {len(recent) + 1} steps have failed, and max_skip_share is {self._share}"
        return None


@dataclass(frozen=True)
class Response:
    """What the user wants done when a check finds harm, and how often a step may be skipped for it."""

    option: str  # This is the name of the user's option, for messages.
    action: Action
    max_consecutive_skips: int
    max_skip_share: float
    tally: Tally | None = None  # With a tally, all optimizers share one budget of skips, which checkpoints keep.


class Snapshots(Protocol):
    def refusal(self) -> str | None:
        """Why the run cannot go on after another rollback, if it cannot."""


class Policy:
    def __init__(self, options: Options, group: RankGroup, snapshots: Snapshots | None) -> None:
        self._options = options
        self._group = group
        self._snapshots = snapshots
        self._budgets: dict[tuple[str, int], SkipBudget] = {}
        self._side_budgets: WeakKeyDictionary[Optimizer, SkipBudget] = WeakKeyDictionary()

    def decide(self, response: Response | None, finding: Finding, update: Update | None) -> Decision:
        """Decide without changing anything. This is collective if the finding's update may be skipped."""
        decision = self._decide(response, finding, update)
        if decision.action is Action.STOP and finding.incident.kind in self._options.silence:
            return APPLY if finding.harm is Harm.NONE else replace(decision, action=Action.SKIP)
        return decision

    def _decide(self, response: Response | None, finding: Finding, update: Update | None) -> Decision:
        incident = finding.incident
        if incident.action == "raise" or incident.kind in self._options.fatal:
            return Decision(Action.STOP)
        if response is None or finding.harm is Harm.NONE or response.action is Action.APPLY:
            return APPLY
        if response.action is Action.STOP:
            return Decision(Action.STOP)

        is_side = update is not None and update.is_side
        snapshots = self._snapshots if response.action is Action.ROLL_BACK and not is_side else None
        limit = None
        if finding.harm is Harm.UPDATE:
            if snapshots is not None and incident.cause in ("device", "link"):
                return Decision(Action.STOP, f"not skipped: a faulty {incident.cause} would only fail again")
            refusal = self._group.first("the skip limits", lambda: self._why_not_skip(response, finding, update))
            if refusal is None:
                return SKIP
            limit = f"not skipped: {refusal}"
        if snapshots is None:
            return Decision(Action.STOP, limit)
        limit = snapshots.refusal()
        return Decision(Action.STOP if limit else Action.ROLL_BACK, limit, restores_snapshot=True)

    def _why_not_skip(self, response: Response, finding: Finding, update: Update | None) -> str | None:
        if refusal := finding.obstacle or self.budget(response, update).refusal():
            return refusal
        return "this optimizer moves weights between evaluations" if update and update.step.moved_midway else None

    def budget(self, response: Response, update: Update | None) -> SkipBudget:
        """The budget that a skip of this update counts against."""
        limits = response.max_consecutive_skips, response.max_skip_share
        if update is not None and update.is_side and update.optimizer is not None:
            return self._side_budgets.setdefault(update.optimizer, SkipBudget(*limits))
        key = response.option, update.step.series if update is not None and response.tally is None else 0
        if key not in self._budgets:
            self._budgets[key] = SkipBudget(*limits, response.tally)
        return self._budgets[key]
