"""What is known of one rank in a run that has stopped moving, and how a report words that."""

from dataclasses import dataclass

from lightning_nanwatch.comm.waiting import TAP, Stack, is_loading, waits_for_peers
from lightning_nanwatch.liveness.alignment import Entry
from lightning_nanwatch.records.incident import name_ranks
from lightning_nanwatch.records.progress import Progress
from lightning_nanwatch.records.user_code import FRAMEWORK, distance, short

_MOST_GROUPS = 4


@dataclass(frozen=True)
class RankStatus:
    """``state`` is one of these:

    - ``"alive"``.
    - ``"silent"``: it has no heartbeat.
    - ``"dead"``: its process has gone in the middle of a run.
    - ``"finished"``: it has exited after its run, or has left the loop that other ranks are still in.
    - ``"missing"``: it has never signed in.
    """

    progress: Progress
    state: str = "alive"
    stack: Stack = ()
    collectives: int = 0
    history: list[Entry] | None = None

    @property
    def is_waiting(self) -> bool:
        progress = self.progress
        return self.state == "finished" or progress.is_waiting or waits_for_peers(self.stack, progress.is_computing)

    def words(self) -> str:
        progress = self.progress
        where = "loading" if is_loading(self.stack) else progress.phase
        if progress.is_in_loop:
            batch = "" if progress.batch_idx is None else f", batch {progress.batch_idx}"
            where = f"step {progress.step}{batch}, {where}"
        if self.state == "missing":
            return "has not arrived"
        if self.state == "dead":
            return f"has died; last seen at {where}" + (f", {progress.source}" if progress.source else "")
        if self.state == "finished" or progress.phase == "end of run":
            left = ", and has exited or destroyed its process group" if progress.has_left else ""
            return f"has finished its run, after step {progress.step}{left}"
        silent = "no heartbeat, as when the GIL is held, the process is stopped or its node is cut off; last seen at "
        head = silent + where if self.state == "silent" else f"{where}, after {self.collectives} collectives"
        frames = [frame for frame in self.stack if distance(frame[0]) < FRAMEWORK][:3]
        innermost = [frame for frame in self.stack[:2] if not frame[0].endswith(TAP)][:1]
        frames = frames if innermost == frames[:1] else [*innermost, *frames]
        return "\n".join([head, *(f"    {short(file, line)} in {name}" for file, line, name in frames)])


def is_any_in_loop(ranks: dict[int, RankStatus]) -> bool:
    return any(each.progress.is_in_loop and each.state != "finished" for each in ranks.values())


def in_groups(ranks: dict[int, RankStatus], first: list[int]) -> str:
    """Say where the ranks are, with those at one place together, and with the ranks in ``first`` on top."""
    groups: dict[str, list[int]] = {}
    for rank in dict.fromkeys([*first, *ranks]):
        if rank in ranks:
            groups.setdefault(ranks[rank].words(), []).append(rank)
    lines = [f"{name_ranks(members)}: {place}" for place, members in list(groups.items())[:_MOST_GROUPS]]
    lines += [f"and {len(groups) - _MOST_GROUPS} more groups"] * (len(groups) > _MOST_GROUPS)
    return "\n".join(lines)
