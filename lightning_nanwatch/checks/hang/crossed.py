"""Finds collectives that met by accident. They have the same size, so nothing hangs, and their values are mixed."""

from dataclasses import replace

from typing_extensions import override

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.checks.hang.alignment import Difference, any_conflict
from lightning_nanwatch.checks.hang.calls import Call, are_swapped
from lightning_nanwatch.checks.hang.history import History
from lightning_nanwatch.engine.check import Check, Context
from lightning_nanwatch.records.incident import Incident, odd_ones_out
from lightning_nanwatch.records.table import Table

_FIRST_STEPS, _PERIOD = (1, 3, 10), 200


class CrossedCalls(Check):
    """Each rank posts its latest calls from time to time, and goes on."""

    def __init__(self, context: Context, history: History | None) -> None:
        super().__init__(context)
        self._history, self._exchanges = history, 0
        self._post = self.responder.topic("the collectives", crossed_calls, lambda each: (each.kind, each.source))

    def _compare(self, occasion: str) -> None:
        calls = [] if self._history is None else self._history.take_unusual()
        self._post(lambda: calls, round=(occasion, self.group.progress.position))

    @override
    def exchanged(self, step: Step, table: Table) -> None:
        self._exchanges += 1
        if self._exchanges in _FIRST_STEPS or self._exchanges % _PERIOD == 0:
            self._compare(f"exchange {self._exchanges}")

    @override
    def epoch_start(self) -> None:
        if self.group.progress.passes > 1:  # The hooks that end an epoch have run by now.
            self._compare("epoch")

    @override
    def evaluation_end(self) -> None:
        self._compare("evaluation")

    @override
    def loop_end(self, deadline: float) -> None:
        self._compare("end")


def crossed_calls(posted: dict[int, list[tuple[int, int, Call]]]) -> Incident | None:
    """Judge each rank's list of turns, steps and calls."""
    by_turn: dict[int, dict[int, Call]] = {}
    steps = {}
    for rank, own in posted.items():
        for turn, step, call in own:
            by_turn.setdefault(turn, {})[rank], steps[turn] = call, step
    differing = {turn: calls for turn, calls in sorted(by_turn.items()) if len(set(calls.values())) > 1}
    for turn, calls in differing.items():
        first = next(iter(calls))
        other = next(rank for rank in calls if calls[rank] != calls[first])
        pair = calls[first], calls[other]
        pairs = ((each[first], each[other]) for each in differing.values() if first in each and other in each)
        if any_conflict(dict.fromkeys(calls.values())) or any(are_swapped(pair, each) for each in pairs):
            return _incident(calls, pair, steps[turn])
    return None


def _incident(calls: dict[int, Call], pair: tuple[Call, Call], step: int) -> Incident:
    ranks = odd_ones_out({rank: call.subject or (call.places, call.label) for rank, call in calls.items()})
    difference = Difference(dict(calls), ranks or sorted(calls), step)
    first, second = (call.subject for call in pair)
    what = f"{first} was combined with {second}" if first and second and first != second else "these calls have met"
    evidence = difference.evidence("make these calls in the same order on every rank")
    evidence = replace(evidence, found=f"{what}, so the results of both are wrong")
    summary = "Different collectives have mixed their values"
    return Incident(
        "collective_mismatch",
        summary,
        difference.ranks,
        "warning",
        step=step,
        source=difference.source,
        evidence=evidence,
    )
