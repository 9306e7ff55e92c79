"""Ending a run on every rank, even if the other ranks are waiting in a collective."""

import time
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

import torch.distributed as dist

from lightning_nanwatch.comm.heartbeat import BRIEF_WAIT, HostLeaves
from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.comm.transfers import abort_collectives
from lightning_nanwatch.records.incident import Incident, NanWatchError

_TOGETHER = 2.0  # Ranks that leave within this many seconds of each other leave together.
_HOST_FIRST = 0.2


def announce(group: RankGroup, news: Incident | str, written: bool = False) -> bool:
    """Tell every rank of an incident, or of why this rank is leaving. Rank 0 records an incident not yet written.

    Returns:
        False if rank 0 has gone before it could do that, and no other incident has stopped the run.
    """
    heartbeat = group.heartbeat
    is_heard = False
    try:
        if not heartbeat.over:
            number = heartbeat.post(news, written)
            heartbeat.listen()
            group.channel.wait(lambda: heartbeat.over or heartbeat.written(number), BRIEF_WAIT, interruptible=False)
            is_heard = heartbeat.last_post >= number and not heartbeat.is_store_gone
    except RuntimeError:
        heartbeat.note_store_gone()
    return is_heard or heartbeat.stop_incident is not None


def abort(group: RankGroup, incident: Incident, written: bool = False) -> NoReturn:
    """Stop every rank from this one. The others' collectives then fail, and they raise this incident instead."""
    announce(group, incident, written)
    _wait_for_sign_offs(group, BRIEF_WAIT)
    if group.world_size > 1 and dist.is_initialized():
        abort_collectives()
        with suppress(RuntimeError):
            dist.destroy_process_group()
    raise NanWatchError(group.heartbeat.stop_incident or incident)


def end_processes(group: RankGroup, also: list[int]) -> NoReturn:
    """Exit from any thread. If some rank has not signed off, also kill the ranks in ``also`` that are on this host."""
    seconds = 3 * group.heartbeat.interval + 1
    some_remain = not _wait_for_sign_offs(group, seconds)
    if group.rank == 0:  # It may have launched the others, which need time to end their own loaders' workers.
        group.channel.wait(
            lambda: len(group.dead_local_peers()) == len(group.local_peers), seconds, interruptible=False
        )
    group.heartbeat.end_process([member.pid for member in group.local_peers if some_remain and member.rank in also])


def leave(group: RankGroup, after_report: bool, seconds: float) -> None:
    """Finish this rank's use of the store. Rank 0 hosts the store, so it gives the others ``seconds`` to leave first.

    With ``after_report`` the others first wait until rank 0 has written the report, because a launcher kills every
    rank soon after one has failed.
    """
    store = group.channel.store
    heartbeat = group.heartbeat
    with suppress(RuntimeError):
        if after_report and not heartbeat.over:
            if group.rank == 0:
                store.set("reported", "")
            patience = BRIEF_WAIT / 2 if group.is_cut_off else 6 * BRIEF_WAIT  # No word reaches a rank that is cut off.
            group.channel.wait(lambda: heartbeat.over or store.check(["reported"]), patience, interruptible=False)
    group.progress.finished = True
    group.progress.has_left = True
    heartbeat.stop()
    if group.rank == 0:
        _wait_for_sign_offs(group, seconds)


def leave_after_the_run(group: RankGroup, may_meet_again: bool) -> None:
    """Do the same for a rank that exits or destroys its process group, while the others may still be at work.

    Args:
        may_meet_again: The process goes on. It may make a new process group at once, which must not find the old store.
    """
    heartbeat = group.heartbeat
    if heartbeat.over or group.is_cut_off:
        return leave(group, False, 0)
    if group.rank == 0:
        group.progress.has_left = True
        _wait_for_sign_offs(group, _TOGETHER, apart_from=1)  # Until then they can still report through this rank.
        with suppress(RuntimeError):
            heartbeat.post(HostLeaves(replace(group.progress)))
            heartbeat.listen()
        return leave(group, False, 3 * heartbeat.interval)
    leave(group, False, 0)
    if may_meet_again:
        time.sleep(_HOST_FIRST)


def _wait_for_sign_offs(group: RankGroup, seconds: float, apart_from: int = 0) -> bool:
    def all_gone() -> bool:
        present = sum(each.pid > 0 for each in group.members) - len(group.dead_local_peers())
        return group.is_cut_off or group.heartbeat.signed_off() >= present - apart_from

    with suppress(RuntimeError):
        return group.channel.wait(all_gone, seconds, interruptible=False)
    return False
