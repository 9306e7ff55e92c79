"""Judges which rank the others are waiting for."""

from collections import Counter
from dataclasses import replace

from lightning_nanwatch.comm.waiting import is_loading
from lightning_nanwatch.liveness.alignment import Difference, first_difference, turns_of
from lightning_nanwatch.liveness.parting import with_parting
from lightning_nanwatch.liveness.rank_status import RankStatus, in_groups, is_any_in_loop
from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident, listed, name_ranks
from lightning_nanwatch.records.progress import Progress
from lightning_nanwatch.records.user_code import code_at, short, user_line
from lightning_nanwatch.replay.samples.names import Sample

_PHASES = (
    *("start-up", "rendezvous", "setup", "start of epoch", "forward", "backward", "optimizer", "diagnosis"),
    *("between steps", "evaluation", "end of evaluation", "end of epoch", "end of run", "teardown", "between runs"),
)
DEATH = "A rank has died"
LEFT_ALONE = ". The run is left alone; set hang_timeout to end it"
_NETWORK = (
    "see that the nodes can reach each other, and that NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME names that network"
)


def _position(rank: RankStatus) -> tuple[object, ...]:
    progress = rank.progress
    return progress.position, progress.passes, _PHASES.index(progress.phase), rank.collectives


def _in_state(ranks: dict[int, RankStatus], state: str) -> list[int]:
    return [rank for rank, each in ranks.items() if each.state == state]


def blame(ranks: dict[int, RankStatus], queued: bool) -> tuple[list[int], str]:
    """Return the ranks that the evidence points to, and what it shows. The list is empty if it singles out none.

    Args:
        queued: Collectives return before they finish, so a rank that makes an extra one runs ahead of the others.
    """
    for state in ("dead", "silent", "missing"):
        if found := _in_state(ranks, state):
            return found, "furthest behind"
    busy = {rank: each for rank, each in ranks.items() if not each.is_waiting}
    if not is_any_in_loop(ranks):
        if busy or not _in_state(ranks, "finished"):
            return sorted(busy), "at work while the others wait"
        return _in_state(ranks, "alive"), "waiting for ranks that have finished"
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


def difference_of(ranks: dict[int, RankStatus]) -> Difference | None:
    """The first turn at which the ranks' collectives differ, if there is one."""
    known = {rank: each for rank, each in ranks.items() if each.history is not None}
    turns = {
        rank: turns_of(each.history or [], each.collectives if each.stack else None) for rank, each in known.items()
    }
    finished = [rank for rank, each in ranks.items() if each.state == "finished" or each.progress.phase == "end of run"]
    found = first_difference(turns | {rank: {} for rank in finished if rank not in turns}, finished) if turns else None
    purposes = [call.purpose for call in found.calls.values() if call is not None] if found else []
    return None if any(each is not None and each.ends_run for each in purposes) else found


def mismatch(ranks: dict[int, RankStatus], difference: Difference) -> Incident:
    """Report a difference that has made a collective fail, or has made gloo abort a rank."""
    dead = _in_state(ranks, "dead")
    found = f"{name_ranks(dead)} died there, as gloo aborts on a mismatch" if dead else "a collective has failed"
    evidence = _with_exits(difference.evidence(), ranks)
    evidence = replace(evidence, found=f"the calls below were made at the same turn, and {found}")
    alive = [each for each in ranks.values() if each.stack]  # The last heartbeat of a dead rank may be some steps old.
    when = min(alive or ranks.values(), key=_position).progress
    guilty = difference.ranks or sorted(difference.calls)
    incident = Incident("collective_mismatch", "The ranks made different collectives", guilty, action="raise")
    incident = replace(_at(incident, when), step=difference.step, source=difference.source, evidence=evidence)
    return with_parting(incident, ranks, difference)


def hang(ranks: dict[int, RankStatus], summary: str, stops: bool, queued: bool) -> Incident:
    """Report the rank that the others wait for, or the collective at which they parted."""
    difference = difference_of(ranks)
    # A rank runs ahead only after an extra collective, and histories that agree show that there was none.
    may_run_ahead = queued and any(each.history is None for each in ranks.values())
    behind, reason = blame(ranks, may_run_ahead) if difference is None else (difference.ranks, "")
    first = ranks[behind[0]] if behind else min(ranks.values(), key=_position)
    if first.state == "dead" and difference is None:
        return _acting(death(ranks), stops)
    frame = user_line((file, line) for file, line, _ in first.stack)
    origin = None
    if not behind:
        origin = "the evidence does not single out a rank, so compare the groups below"
    elif difference is not None:
        origin = f"the ranks made different collectives at the same turn, at step {difference.step}"
    elif frame is not None:
        origin = f"{reason}, at {short(*frame)}\n    {code_at(*frame)}".rstrip()
    if difference is None:
        calls = _awaited_call(ranks)
        remedy = ". If the call above is the stray one, ".join(filter(None, [_remedy(ranks, behind), calls.remedy]))
    else:
        calls = _with_exits(difference.evidence(), ranks)
        remedy = calls.remedy or ""
    evidence = replace(calls, origin=origin, ranks=in_groups(ranks, behind), remedy=remedy)
    source = difference.source if difference else short(*frame) if frame and behind else None

    # The last heartbeat of a rank that gave no stack may be some steps old.
    alive = [each for each in ranks.values() if each.state == "alive"]
    when = min([each for each in alive if each.stack] or alive, key=_position, default=first).progress
    incident = _at(Incident("hang", summary, behind or sorted(ranks), source=source, evidence=evidence), when)
    is_stuck_by_itself = difference is None and behind and not first.is_waiting
    return _acting(incident if is_stuck_by_itself else with_parting(incident, ranks, difference), stops)


def _awaited_call(ranks: dict[int, RankStatus]) -> Evidence:
    """Outside a loop, either side may be at fault. So name the call in which a rank waits, if its purpose is known."""
    for rank, each in ranks.items():
        call = each.history[-1].call if each.history and each.progress.is_waiting else None
        if call is not None and call.purpose is not None:
            return Evidence(calls=f"rank {rank}: {call.words()}", remedy=call.purpose.remedy)
    return Evidence()


def _with_exits(evidence: Evidence, ranks: dict[int, RankStatus]) -> Evidence:
    gone = [rank for rank, each in ranks.items() if each.state == "finished" and each.progress.has_left]
    remedy = f"if {name_ranks(gone)} should not have exited, look there for the reason. Otherwise, {evidence.remedy}"
    return replace(evidence, remedy=remedy) if gone else evidence


def _remedy(ranks: dict[int, RankStatus], blamed: list[int]) -> str:
    rank = ranks[blamed[0]] if blamed else min(ranks.values(), key=_position)
    if rank.state == "missing":
        return "see what keeps this rank from joining the process group, or from building or calling its Trainer"
    if rank.state == "silent" and not rank.stack:
        return "see whether its node is up and on the network, and whether its process is stopped"
    if rank.progress.phase == "rendezvous" and rank.is_waiting:
        return f"all ranks have arrived but cannot connect, so {_NETWORK}"
    if not blamed or rank.is_waiting:
        return "every rank must make the same collectives: look for one, or a sync_dist log, in a branch"
    if is_loading(rank.stack):
        return "its loader gives no batch. See what the dataset or its workers wait for, such as a mount or a lock"
    if len(ranks) == 1:
        return "see what keeps it there"
    if not rank.progress.is_in_loop:
        return (
            "if this work is meant to take so long, do it before the job, or raise the process group's time-out and "
            "hang_timeout. If this rank has passed over a collective, make that call on every rank"
        )
    return "see what keeps this rank there. If it has passed over a collective, make that call on every rank"


def _at(incident: Incident, when: Progress) -> Incident:
    return replace(incident, stage=when.stage, step=when.step, epoch=when.epoch, batch_idx=when.batch_idx)


def _acting(incident: Incident, stops: bool) -> Incident:
    return replace(incident, severity="error" if stops else "warning", action="raise" if stops else "warn")


def death(ranks: dict[int, RankStatus]) -> Incident:
    """Report the dead ranks, with the last batch and the last memory figures of the first of them."""
    dead = _in_state(ranks, "dead")
    last = ranks[dead[0]].progress
    samples = [
        Sample(dead[0], position, index, is_candidate=True).entry() for position, index in enumerate(last.indices)
    ]
    remedy = "look at the end of its output, and in the kernel's log"
    if last.memory.is_host_nearly_full:
        remedy = f"its host's memory was nearly full, and the kernel kills a process when that runs out; {remedy}"
    evidence = Evidence(
        ranks=in_groups(ranks, dead),
        memory=last.memory.words() and f"last seen with {last.memory.words()}",
        batch=f"its last batch had the dataset indices {listed(last.indices, 16)}" if last.indices else None,
        remedy=remedy,
    )
    incident = Incident("hang", DEATH, dead, samples=samples, action="raise", evidence=evidence)
    alive = [each for each in ranks.values() if each.state == "alive" and each.stack]
    return _at(incident, min(alive, key=_position).progress if alive else last)


def arrivals(ranks: dict[int, RankStatus], address: str, is_cut_off: bool) -> str:
    """Say who is at the rendezvous. A rank that is cut off from the store knows only of itself."""
    absent = _in_state(ranks, "missing")
    present = f"Arrived, and waiting at {address}: {name_ranks(sorted(ranks.keys() - set(absent)))}"
    if is_cut_off:
        return f"{present}. Nothing answers there, where rank 0 should listen"
    return f"{present}. Missing: {name_ranks(absent)}"


def missing(ranks: dict[int, RankStatus], address: str, is_cut_off: bool, stops: bool) -> Incident:
    """Report a rendezvous that some ranks have not come to."""
    absent = _in_state(ranks, "missing")
    remedy = (
        "look in the missing ranks' output for an early error. Every node must be started, with its own NODE_RANK, "
        "the same MASTER_ADDR and MASTER_PORT, and the same devices and num_nodes. No firewall may block that port"
    )
    evidence = Evidence(found=arrivals(ranks, address, is_cut_off), remedy=remedy)
    guilty = [0] if is_cut_off and 0 in absent else absent
    return _acting(Incident("hang", "Ranks are missing from the rendezvous", guilty, evidence=evidence), stops)


def moved_again(warning: Incident, seconds: float) -> Incident:
    """Reword the warning for a pause that has ended by itself."""
    return replace(warning, summary="A long pause", severity="note").with_evidence(
        found=f"The run went on by itself after about {seconds:.0f} s",
        remedy="If such pauses are usual, keep hang_timeout and the backend's time-out above them",
    )
