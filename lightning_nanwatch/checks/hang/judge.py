"""Judges which rank the others are waiting for."""

import linecache
from dataclasses import dataclass

from lightning_nanwatch.records.incident import Incident, name_ranks
from lightning_nanwatch.records.progress import Progress
from lightning_nanwatch.records.user_code import FRAMEWORK, distance, short, user_line

_PHASES = (
    *("setup", "start of epoch", "forward", "backward", "optimizer", "diagnosis", "between steps"),
    *("evaluation", "end of evaluation", "end of epoch", "end of run", "finished"),
)
_MOST_GROUPS = 4


@dataclass(frozen=True)
class RankStatus:
    """A rank in a run that has stopped moving. ``stack`` is ``(file, line, function)``, innermost first."""

    progress: Progress
    state: str = "alive"  # The other states are "silent" (with no heartbeat), "dead" and "finished".
    stack: tuple[tuple[str, int, str], ...] = ()
    collectives: int = 0


def _position(rank: RankStatus) -> tuple[object, ...]:
    progress = rank.progress
    waits_for_peers = any(file.endswith("channel.py") and name == "wait" for file, _, name in rank.stack)
    return progress.position, progress.passes, _PHASES.index(progress.phase), rank.collectives, waits_for_peers


def furthest_behind(ranks: dict[int, RankStatus]) -> list[int]:
    """Return the dead ranks, or else the silent ones, or else the last by batch, phase and collectives made."""
    for state in ("dead", "silent"):
        if found := [rank for rank, each in ranks.items() if each.state == state]:
            return found
    last = min(map(_position, ranks.values()))
    return [rank for rank, each in ranks.items() if _position(each) == last]


def _place(rank: RankStatus) -> str:
    progress = rank.progress
    batch = "" if progress.batch_idx is None else f", batch {progress.batch_idx}"
    where = f"step {progress.step}{batch}, {progress.phase}"
    if rank.state == "dead":
        return f"has died; last seen at {where}"
    if rank.state == "finished" or progress.phase == "end of run":
        return f"has finished its run, after step {progress.step}"
    silent = "no heartbeat, as when the GIL is held or the process is stopped; last seen at "
    head = silent + where if rank.state == "silent" else f"{where}, after {rank.collectives} collectives"
    frames = [frame for frame in rank.stack if distance(frame[0]) < FRAMEWORK][:3]
    frames = [*rank.stack[:1], *frames] if rank.stack[:1] != tuple(frames[:1]) else frames
    return "\n".join([head, *(f"    {short(file, line)} in {name}" for file, line, name in frames)])


def hang(ranks: dict[int, RankStatus], seconds: float | None, stops: bool) -> Incident:
    """Report ``seconds`` without progress. That is None if a rank's death showed before any time-out."""
    behind = furthest_behind(ranks)
    first = ranks[behind[0]]
    groups: dict[str, list[int]] = {}
    for rank in [*behind, *(rank for rank in ranks if rank not in behind)]:
        groups.setdefault(_place(ranks[rank]), []).append(rank)
    lines = [f"{name_ranks(members)}: {place}" for place, members in list(groups.items())[:_MOST_GROUPS]]
    lines += [f"and {len(groups) - _MOST_GROUPS} more groups"] * (len(groups) > _MOST_GROUPS)
    frame = user_line((file, line) for file, line, _ in first.stack)
    details = {}
    if frame is not None:
        code = linecache.getline(*frame).strip()[:200]
        details["Origin"] = f"furthest behind, at {short(*frame)}\n    {code}".rstrip()
    if first.state == "dead":
        summary = "A rank has died"
        remedy = (
            "look in its output and the kernel's log; running out of memory is usual. gloo also aborts a rank that "
            "meets another collective than its own, so look at where the others were"
        )
    else:
        summary = f"No progress for {seconds:g} s"
        remedy = "every rank must make the same collectives: look for one, or a sync_dist log, in a branch"
        remedy += "" if stops else ". The run is left alone; set hang_timeout to end it"
    # The last heartbeat of a rank that gave no stack may be some steps old.
    alive = [each for each in ranks.values() if each.state == "alive"]
    when = min([each for each in alive if each.stack] or alive, key=_position, default=first).progress
    return Incident(
        "hang",
        summary,
        behind,
        stage=when.stage,
        step=when.step,
        epoch=when.epoch,
        batch_idx=when.batch_idx,
        source=short(*frame) if frame else None,
        action="raise" if stops else "warn",
        details=details | {"Ranks": "\n".join(lines), "Next": remedy},
    )
