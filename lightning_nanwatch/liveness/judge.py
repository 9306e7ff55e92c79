"""Judges which rank the others are waiting for."""

from collections import Counter
from dataclasses import dataclass, replace

from lightning_nanwatch.comm.waiting import Stack, waits_for_peers
from lightning_nanwatch.liveness.alignment import Difference, Entry, first_difference, turns_of
from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident, name_ranks
from lightning_nanwatch.records.progress import Progress
from lightning_nanwatch.records.user_code import FRAMEWORK, code_at, distance, short, user_line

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
    stack: Stack = ()
    collectives: int = 0
    history: list[Entry] | None = None


def _position(rank: RankStatus) -> tuple[object, ...]:
    progress = rank.progress
    return progress.position, progress.passes, _PHASES.index(progress.phase), rank.collectives


def is_waiting(rank: RankStatus) -> bool:
    return rank.state == "finished" or waits_for_peers(rank.stack, rank.progress.is_computing)


def blame(ranks: dict[int, RankStatus], queued: bool) -> tuple[list[int], str]:
    """Return the ranks that the evidence points to, and what it shows. The list is empty if it singles out none.

    Args:
        queued: Collectives return before they finish, so a rank that makes an extra one runs ahead of the others.
    """
    for state in ("dead", "silent"):
        if found := [rank for rank, each in ranks.items() if each.state == state]:
            return found, "furthest behind"
    busy = {rank: each for rank, each in ranks.items() if not is_waiting(each)}
    last = min(map(_position, ranks.values()))
    behind = [rank for rank, each in busy.items() if _position(each) == last]
    places = Counter(map(_position, ranks.values()))
    usual, count = places.most_common(1)[0]
    odd = [rank for rank, each in ranks.items() if _position(each) != usual] if 2 * count > len(ranks) else []
    if behind and not (queued and odd and usual == last):
        return behind, "furthest behind"
    if behind:  # They may be stuck in their own code, or be waiting for a collective that the others left out.
        return [], "furthest behind"
    return (odd, "apart from the others") if odd else (sorted(busy), "not waiting for the others")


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


def difference_of(ranks: dict[int, RankStatus]) -> Difference | None:
    """The first turn at which the ranks' collectives differ, if there is one."""
    known = {rank: each for rank, each in ranks.items() if each.history is not None}
    turns = {
        rank: turns_of(each.history or [], each.collectives if each.stack else None) for rank, each in known.items()
    }
    finished = [rank for rank, each in ranks.items() if each.progress.phase in ("end of run", "finished")]
    found = first_difference(turns | {rank: {} for rank in finished if rank not in turns}, finished) if turns else None
    purposes = [call.purpose for call in found.calls.values() if call is not None] if found else []
    return None if any(each is not None and each.ends_run for each in purposes) else found


def mismatch(ranks: dict[int, RankStatus], difference: Difference) -> Incident:
    """Report a difference that has made a collective fail, or has made gloo abort a rank."""
    dead = [rank for rank, each in ranks.items() if each.state == "dead"]
    found = f"{name_ranks(dead)} died there, as gloo aborts on a mismatch" if dead else "a collective has failed"
    evidence = replace(difference.evidence(), found=f"the calls below were made at the same turn, and {found}")
    alive = [each for each in ranks.values() if each.stack]  # The last heartbeat of a dead rank may be some steps old.
    when = min(alive or ranks.values(), key=_position).progress
    guilty = difference.ranks or sorted(difference.calls)
    summary = "The ranks made different collectives"
    return Incident(
        "collective_mismatch",
        summary,
        guilty,
        stage=when.stage,
        step=difference.step,
        epoch=when.epoch,
        batch_idx=when.batch_idx,
        source=difference.source,
        action="raise",
        evidence=evidence,
    )


def hang(ranks: dict[int, RankStatus], seconds: float | None, stops: bool, queued: bool) -> Incident:
    """Report ``seconds`` without progress. That is None if a rank's death showed before any time-out."""
    difference = difference_of(ranks) if seconds is not None else None
    # A rank runs ahead only after an extra collective, and histories that agree show that there was none.
    may_run_ahead = queued and any(each.history is None for each in ranks.values())
    behind, reason = blame(ranks, may_run_ahead) if difference is None else (difference.ranks, "")
    first = ranks[behind[0]] if behind else min(ranks.values(), key=_position)
    groups: dict[str, list[int]] = {}
    for rank in [*behind, *(rank for rank in ranks if rank not in behind)]:
        groups.setdefault(_place(ranks[rank]), []).append(rank)
    lines = [f"{name_ranks(members)}: {place}" for place, members in list(groups.items())[:_MOST_GROUPS]]
    lines += [f"and {len(groups) - _MOST_GROUPS} more groups"] * (len(groups) > _MOST_GROUPS)
    frame = user_line((file, line) for file, line, _ in first.stack)
    line = short(*frame) if frame and behind else None
    origin = None
    if not behind:
        origin = "the evidence does not single out a rank, so compare the groups below"
    elif difference is not None:
        origin = f"the ranks made different collectives at the same turn, at step {difference.step}"
    elif frame is not None:
        origin = f"{reason}, at {short(*frame)}\n    {code_at(*frame)}".rstrip()

    calls = Evidence() if difference is None else difference.evidence()
    if first.state == "dead":
        summary = "A rank has died"
        remedy = "look in its output and the kernel's log; running out of memory is usual"
    else:
        summary = f"No progress for {seconds:g} s"
        remedy = "every rank must make the same collectives: look for one, or a sync_dist log, in a branch"
        if behind and not is_waiting(first):
            remedy = "see what keeps this rank there. If it has passed over a collective, make that call on every rank"
        remedy = calls.remedy or remedy
        remedy += "" if stops else ". The run is left alone; set hang_timeout to end it"

    # The last heartbeat of a rank that gave no stack may be some steps old.
    alive = [each for each in ranks.values() if each.state == "alive"]
    when = min([each for each in alive if each.stack] or alive, key=_position, default=first).progress
    return Incident(
        "hang",
        summary,
        behind or sorted(ranks),
        stage=when.stage,
        step=when.step,
        epoch=when.epoch,
        batch_idx=when.batch_idx,
        source=difference.source if difference else line,
        severity="error" if stops else "warning",
        action="raise" if stops else "warn",
        evidence=replace(calls, origin=origin, ranks="\n".join(lines), remedy=remedy),
    )


def moved_again(warning: Incident, seconds: float) -> Incident:
    """Reword the warning for a pause that has ended by itself."""
    return replace(warning, summary="A long pause", severity="note").with_evidence(
        found=f"The run went on by itself after about {seconds:.0f} s",
        remedy="If such pauses are usual, keep hang_timeout and the backend's time-out above them",
    )
