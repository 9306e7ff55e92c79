"""Lines up the ranks' histories of collectives, and words the first turn at which they differ."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from itertools import combinations, islice
from operator import ne
from typing import NamedTuple

from lightning_nanwatch.liveness.calls import GRADIENTS, Call, conflict
from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import name_ranks
from lightning_nanwatch.records.progress import Place

Group = tuple[str, tuple[int, ...]]  # This is a process group's name and its ranks, or no ranks for all of them.
Turn = tuple[Group, int]
_MOST_SHOWN = 4
_SAME_CALLS = "every rank must make the same collectives in the same order, so take this one out of its branch"


class Entry(NamedTuple):
    group: Group
    turn: int
    step: int
    call: Call
    place: Place = Place()


Turns = dict[Turn, Entry]  # These are in the order made.


@dataclass(frozen=True)
class Difference:
    """The first call of each rank that its peers did not meet. It is None for a rank that has finished instead."""

    calls: dict[int, Call | None]
    ranks: list[int]  # These are the minority, or else the ranks with the extra call. It may be empty.
    step: int
    places: dict[int, Place] = field(default_factory=dict)  # The ranks were here when they made those calls.

    def evidence(self, usual_remedy: str = _SAME_CALLS) -> Evidence:
        groups: dict[str, list[int]] = {}
        for rank in sorted(self.calls, key=lambda rank: (rank not in self.ranks, rank)):
            call = self.calls[rank]
            groups.setdefault("none, and finished its run" if call is None else call.words(), []).append(rank)
        lines = [f"{name_ranks(ranks)}: {words}" for words, ranks in list(groups.items())[:_MOST_SHOWN]]
        remedies = (each.remedy for call in self._by_interest() for each in (call.purpose, call.feature) if each)
        first = self._by_interest()[0]
        remedy = next(filter(None, remedies), usual_remedy) if first.purpose is not None else usual_remedy
        sites = {(call.op, call.subject, call.lines) for call in self._by_interest()}
        sizes = {call.size for call in self._by_interest()}
        if len(sites) == 1 and len(sizes) > 1:
            remedy = "the tensors must have one size and dtype on every rank, so pad them, or use all_gather_object"
        return Evidence(calls="\n".join(lines), remedy=remedy)

    def _by_interest(self) -> list[Call]:
        order = sorted(self.calls, key=lambda rank: (-_extraness(self.calls[rank]), rank not in self.ranks))
        return [call for rank in order if (call := self.calls[rank]) is not None]

    @property
    def source(self) -> str | None:
        return next((call.places[0] for call in self._by_interest() if call.lines), None)


def turns_of(history: list[Entry], made: int | None = None) -> Turns:
    """Give each turn its call. ``made`` is how many the rank has begun among all ranks, if that is known."""
    turns: Turns = {}
    next_turns: dict[Group, int] = {}
    in_cpp: dict[Group, Entry] = {}

    def fill(group: Group, end: int) -> None:
        if (entry := in_cpp.get(group)) is not None:
            start = max(next_turns[group], end - 1024)
            turns.update({(group, turn): entry for turn in range(start, end)})

    for entry in history:
        fill(entry.group, entry.turn)
        next_turns[entry.group] = entry.turn + (not entry.call.is_in_cpp)
        if entry.call.is_in_cpp:
            in_cpp[entry.group] = entry
        else:
            turns[entry.group, entry.turn] = entry
    if history and history[-1].call.is_in_cpp:
        last = history[-1]
        fill(last.group, last.turn + 1 if made is None or last.group[1] else made)
    return turns


def first_difference(turns: dict[int, Turns], finished: Collection[int] = ()) -> Difference | None:
    """Return None if the ranks agree as far as they have come, as when one of them is merely behind."""
    ends: dict[int, dict[Group, int]] = {rank: {} for rank in turns}
    made: dict[Turn, dict[Call, None]] = {}
    for rank, own in turns.items():
        for (group, turn), entry in own.items():
            ends[rank][group] = turn
            made.setdefault((group, turn), {})[entry.call] = None
    groups = {group for group, _ in made}
    common = {g: min(ends[rank].get(g, -1) for rank in turns if not g[1] or rank in g[1]) for g in groups}
    clashes = {place for place, calls in made.items() if any_conflict(calls)}
    unmet = clashes | {(group, turn) for group, turn in made if turn > common[group]}
    shifts = {shift for place in clashes if (shift := _where_shift_began(made, place)) is not None}
    unmet |= shifts
    firsts = {rank: place for rank, own in turns.items() if (place := next(filter(unmet.__contains__, own), None))}
    entries = {rank: turns[rank][place] for rank, place in firsts.items()}
    calls: dict[int, Call | None] = {rank: entry.call for rank, entry in entries.items()}
    calls |= dict.fromkeys(rank for rank in finished if rank not in calls)
    is_shifted = not shifts.isdisjoint(firsts.values())
    sides = _sides(calls, {rank: place[0] for rank, place in firsts.items()}, ne if is_shifted else conflict)
    if len(sides) < 2:
        return None

    following = {rank: turns[rank].get((group, turn + 1)) for rank, (group, turn) in firsts.items()}
    later = {rank: None if entry is None else entry.call for rank, entry in following.items()}
    step = min(entry.step for entry in entries.values())
    places = {rank: entry.place for rank, entry in entries.items()}
    return Difference(calls, _odd_side(sides, calls, later, places), step, places)


def _where_shift_began(made: dict[Turn, dict[Call, None]], place: Turn) -> Turn | None:
    """An extra call can meet one that is like it. From there on, its rank makes each call a turn after the others."""
    group, turn = place
    began = None
    while any(call in made.get((group, turn - 1), ()) for call in made[group, turn]):
        turn -= 1
        calls = made[group, turn]
        if len(calls) > 1 and all(call.is_plain for call in calls):
            began = group, turn
    return began


def any_conflict(calls: Iterable[Call]) -> bool:
    return any(conflict(*pair) for pair in combinations(islice(calls, 16), 2))


def _sides(
    calls: dict[int, Call | None], groups: dict[int, Group], differ: Callable[[Call, Call], bool]
) -> list[list[int]]:
    """Sort the ranks into those whose calls would meet. Like calls in separate subgroups count as one."""

    def meet(first: int, second: int) -> bool:
        one = calls[first]
        other = calls[second]
        if one is None or other is None:
            return one is other
        return not differ(one, other) and bool(groups[first][1]) == bool(groups[second][1])

    sides: list[list[int]] = []
    for rank in sorted(calls):
        if (side := next((side for side in sides if meet(side[0], rank)), None)) is None:
            sides.append(side := [])
        side.append(rank)
    return sides


def _extraness(call: Call | None) -> int:
    """How likely a call is to be an extra one, and not just the next that its rank had to make."""
    if call is None or call.is_routine:
        return 0 if call is None else 1 + (call.op == "broadcast" and call.is_in_cpp)
    if not call.lines or call.purpose == GRADIENTS:
        return 3
    return 4 if call.op == "barrier" and call.purpose is None else 5


def _is_same(first: Call, second: Call) -> bool:
    return not conflict(first, second) and (not first.is_plain or first.places[:1] == second.places[:1])


def _odd_side(
    sides: list[list[int]], calls: dict[int, Call | None], later: dict[int, Call | None], places: dict[int, Place]
) -> list[int]:
    largest = max(map(len, sides))
    if [len(side) for side in sides].count(largest) == 1:
        return sorted(rank for side in sides if len(side) < largest for rank in side)

    def score(side: list[int]) -> tuple[int, bool, int]:
        others = [call for other in sides if other is not side and (call := calls[other[0]]) is not None]
        # A rank that has made an extra call goes on to the one that the others made in its place.
        following = later.get(side[0])
        catches_up = following is not None and any(_is_same(call, following) for call in others)
        # The others have not made the call, and so have gone on to a later batch.
        return _extraness(calls[side[0]]), catches_up, -places.get(side[0], Place()).position

    scores = list(map(score, sides))
    return sides[scores.index(max(scores))] if scores.count(max(scores)) == 1 else []
