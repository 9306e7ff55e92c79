"""Finds collectives that met by accident. They have the same size, so nothing hangs, and their values are mixed."""

import pickle
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from itertools import groupby

from lightning_nanwatch.capture.events import EpochStarted, EvaluationEnded, LoopEnded, TableArrived, on_event
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.liveness.alignment import Difference, any_conflict
from lightning_nanwatch.liveness.calls import Call, swapped
from lightning_nanwatch.liveness.history import History, Noted
from lightning_nanwatch.records.incident import Incident, odd_ones_out

_FIRST_STEPS = (1, 3, 10)
_PERIOD = 200
_MOST_READ = 8

Posted = list[Noted]


class CrossedCalls(Check):
    """Each rank posts its latest calls from time to time, and goes on."""

    requires = ()
    needs_peers = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._history = self.loop.find(History)  # A rank without one still posts, so that no round stays open.
        self._exchanges = 0
        self._post = self.responder.topic("the collectives", crossed_calls, lambda each: (each.kind, each.source))

    def _compare(self, occasion: str) -> None:
        calls = [] if self._history is None else self._history.take_unusual()
        self._post(partial(packed, calls), round=(occasion, self.group.progress.position))

    @on_event
    def _exchanged(self, event: TableArrived) -> None:
        self._exchanges += 1
        if self._exchanges in _FIRST_STEPS or self._exchanges % _PERIOD == 0:
            self._compare(f"exchange {self._exchanges}")

    @on_event
    def _epoch_start(self, event: EpochStarted) -> None:
        if self.group.progress.passes > 1:  # The hooks that end an epoch have run by now.
            self._compare("epoch")

    @on_event
    def _evaluation_end(self, event: EvaluationEnded) -> None:
        self._compare("evaluation")

    @on_event
    def _loop_end(self, event: LoopEnded) -> None:
        self._compare("end")


def packed(calls: Posted) -> bytes:
    """Ranks that have made the same calls give the same bytes, so that rank 0 need not read them.

    A variable that has one value in all of them is left out. It cannot tell calls apart, and may hold the rank.
    """
    values: dict[str, set[int]] = {}
    for name, value in (each for noted in calls for each in noted.call.strings.items()):
        values.setdefault(name, set()).add(value)
    alike: dict[Hashable, Call] = {}
    stretches: dict[Hashable, int] = {}  # The ranks' own names for them may differ.
    shared = []
    for turn, step, call, stretch in calls:
        call = replace(call, strings={name: each for name, each in call.strings.items() if len(values[name]) > 1})
        call = alike.setdefault((_identity(call), call.variables), call)
        shared.append((turn, step, call, stretches.setdefault(stretch, len(stretches))))
    return pickle.dumps(shared)


def crossed_calls(posted: dict[int, bytes]) -> Incident | None:
    """Judge what ``packed`` has given on each rank. Among many kinds of post, the commonest and the rarest are read."""
    kinds = [each for each, _ in Counter(posted.values()).most_common()]
    if len(kinds) < 2:
        return None
    read = {each: pickle.loads(each) for each in dict.fromkeys([*kinds[:_MOST_READ], *kinds[-_MOST_READ:]])}
    if _crossed(dict(enumerate(read.values()))) is None:
        return None
    return _crossed({rank: read[each] for rank, each in posted.items() if each in read})


def _crossed(posted: dict[int, Posted]) -> Incident | None:
    """Only calls of one stretch are taken for swapped. Two batches may well take two branches in either order."""
    turns: dict[int, dict[int, Call]] = {}
    stretch_of: dict[int, tuple[int, Hashable]] = {}
    for rank, own in posted.items():
        for turn, step, call, stretch in own:
            turns.setdefault(turn, {})[rank] = call
            stretch_of.setdefault(turn, (step, stretch))
    for (step, _), together in groupby(sorted(turns), stretch_of.__getitem__):
        if found := _in_one_stretch([turns[turn] for turn in together], step):
            return found
    return None


def _in_one_stretch(turns: list[dict[int, Call]], step: int) -> Incident | None:
    differing = [calls for calls in turns if len(set(map(_identity, calls.values()))) > 1]
    for calls in differing:
        first = next(iter(calls))
        other = next(rank for rank in calls if _identity(calls[rank]) != _identity(calls[first]))
        pair = calls[first], calls[other]
        if any_conflict(dict.fromkeys(calls.values())):
            subjects = {call.subject for call in pair}
            is_named = len(subjects - {None}) == 2
            what = f"{pair[0].subject} was combined with {pair[1].subject}" if is_named else "these calls have met"
            return _incident(calls, what, step)
        for each in differing:
            if first in each and other in each and (which := swapped(pair, (each[first], each[other]))):
                return _incident(calls, f"{which} have met", step)
    return None


def _identity(call: Call) -> Hashable:
    return call, tuple(call.strings.items())


def _incident(calls: dict[int, Call], what: str, step: int) -> Incident:
    ranks = odd_ones_out({rank: call.subject or (call.places, call.label) for rank, call in calls.items()})
    ranks = ranks or odd_ones_out({rank: _identity(call) for rank, call in calls.items()})
    difference = Difference(dict(calls), ranks, step)
    evidence = difference.evidence("make these calls in the same order on every rank")
    return Incident(
        "collective_mismatch",
        "Different collectives have mixed their values",
        ranks,
        "warning",
        step=step,
        source=difference.source,
        evidence=replace(evidence, found=f"{what}, so each result mixes the values of both"),
    )
