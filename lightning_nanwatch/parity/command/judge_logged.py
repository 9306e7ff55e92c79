"""Compares what the script has logged on one rank with what it has logged on N."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from lightning_nanwatch.parity.differences import Cause, Difference, ratio_of
from lightning_nanwatch.parity.probe.trace import Figure, Moment, Trace
from lightning_nanwatch.records.incident import by_rank


@dataclass(frozen=True)
class _Case:
    """One figure at one moment."""

    moment: Moment
    one: Figure
    ranks: dict[int, float]  # These ranks have logged it.
    is_result: bool

    @property
    def shown(self) -> float:
        return self.ranks[min(self.ranks)]

    @property
    def ratio(self) -> float:
        return ratio_of(self.shown, self.one.value)

    @property
    def is_whole(self) -> bool:
        return all(each.is_integer() for each in (self.one.value, *self.ranks.values()))


class LoggedFigures:
    """``differences`` are the figures that are wrong on N ranks. ``local`` ones are right for a rank's own share."""

    def __init__(self, one: Trace, ranks: list[Trace], tolerance: float, compares_steps: bool) -> None:
        self._one = one
        self._ranks = ranks
        self._tolerance = tolerance
        self.differences: list[Difference] = []
        self.local: list[str] = []
        self.of_steps: set[str] = set()
        cases = defaultdict(list)
        for moment, figure in one.figures.items():
            theirs = {each.rank: each.figures[moment] for each in ranks if moment in each.figures}
            if theirs and (moment.is_of_epoch or compares_steps):
                values = {rank: each.value for rank, each in theirs.items()}
                is_result = any(each.is_result for each in theirs.values())
                cases[moment.name, moment.is_of_epoch].append(_Case(moment, figure, values, is_result))
        self.compared = len({name for name, _ in cases})
        for (name, is_of_epoch), series in cases.items():
            if name not in [each.name for each in self.differences] and not all(each.one.is_rate for each in series):
                (self._judge_epochs if is_of_epoch else self._judge_steps)(series)

    def _is_close(self, first: float, second: float) -> bool:
        is_both_nan = math.isnan(first) and math.isnan(second)
        return is_both_nan or math.isclose(first, second, rel_tol=self._tolerance, abs_tol=1e-6)

    def _agrees(self, case: _Case) -> bool:
        """Whether the figure has been put together from all ranks."""
        alike = all(math.isclose(each, case.shown, rel_tol=1e-6) for each in case.ranks.values())
        return alike and len(case.ranks) == len(self._ranks)

    def _factor(self, case: _Case) -> str | None:
        n = len(self._ranks)
        factors = {"counted_n_times": n, "divided_by_n": 1 / n}
        return next((cause for cause, factor in factors.items() if self._is_close(case.ratio, factor)), None)

    def _judge_steps(self, series: list[_Case]) -> None:
        """A step's figure is often meant for the rank's own batch, and a whole number counts something of it."""
        odd = [each for each in series if not self._is_close(each.shown, each.one.value)]
        if not odd or all(each.is_whole for each in series):
            return
        if all(map(self._agrees, series)) or all(map(self._factor, odd)):
            self._add(odd[0], self._factor(odd[0]) or "unknown")

    def _judge_epochs(self, series: list[_Case]) -> None:
        odd = [each for each in series if not self._is_close(each.shown, each.one.value)]
        if not odd or self._is_a_count(case := odd[0]) or self._is_own_loss(case):
            return
        if self._agrees(case):
            self._add(case, self._factor(case) or "unknown")
        elif len(case.ranks) == 1:
            self._add(case, self._factor(case) or "own_share")
        elif case.is_result:
            self._add(case, "own_share")
        else:
            self.local.append(case.moment.name)

    def _is_batch_size(self, value: float) -> bool:
        sizes = [each.sizes for trace in self._ranks for each in trace.readings.values() if each.sizes]
        return any(min(each) - 1e-4 <= value <= max(each) + 1e-4 or value == sum(each) for each in sizes)

    def _is_a_count(self, case: _Case) -> bool:
        """Whether it tells of the samples that a rank has had, or of the set-up."""
        if self._is_batch_size(case.shown) and self._is_close(case.ratio, 1 / len(self._ranks)):
            return True
        has_read_all = any(each.is_same_on_all_ranks for each in self._one.readings.values())
        sizes = [each.batch_size for each in self._one.readings.values()] or [self._one.batch_size]
        is_of_set_up = case.one.value == 1 or any(size and not case.one.value % size for size in sizes)
        return case.is_whole and self._factor(case) == "counted_n_times" and is_of_set_up and not has_read_all

    def _is_own_loss(self, case: _Case) -> bool:
        """Whether it follows the training loss of the rank's own batches, as a sample of the whole loss."""
        own, whole = self._ranks[min(case.ranks)].losses, self._one.losses
        spans = [slice(start, end) for end in range(len(own) + 1) for start in range(end)]
        ratios = [ratio_of(sum(own[each]), sum(whole[each])) for each in spans if each.stop <= len(whole)]
        is_like_mean = abs(math.log(abs(case.ratio) or 1e-9)) < math.log(len(self._ranks)) / 2
        return is_like_mean and any(math.isclose(case.ratio, each, rel_tol=2e-5) for each in ratios)

    def _add(self, case: _Case, cause: str) -> None:
        shown = by_rank({rank: f"{value:.4g}" for rank, value in case.ranks.items()})
        why = Cause.of(cause, len(self._ranks), detail=f"{shown}; {case.one.value:.4g} on one device", what="logged")
        if cause == "unknown":
            why = replace(why, explanation=f"unknown: it is {case.shown:.6g}, and {case.one.value:.6g} on one device")
        if not case.moment.is_of_epoch:
            self.of_steps.add(case.moment.name)
        self.differences.append(Difference("logged", case.moment.name, case.ratio, abs(case.ratio - 1), why))


def unsteady(first: Trace, second: Trace) -> set[str]:
    """The figures that differ between two runs that are alike, such as times."""
    pairs = [
        (moment.name, each.value, second.figures.get(moment, each).value) for moment, each in first.figures.items()
    ]
    return {name for name, a, b in pairs if not math.isclose(a, b, rel_tol=1e-4) and not math.isnan(a)}
