"""Ending a run on every rank, even if the other ranks are waiting in a collective."""

from contextlib import suppress
from typing import NoReturn

import torch.distributed as dist

from lightning_nanwatch.comm.heartbeat import BRIEF_WAIT
from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.comm.transfers import abort_collectives
from lightning_nanwatch.records.incident import Incident, NanWatchError
from lightning_nanwatch.utils.processes import end_process


def announce(group: RankGroup, news: Incident | str, written: bool = False) -> None:
    """Tell every rank of an incident, or of why this rank is leaving. Rank 0 records an incident not yet written."""
    heartbeat = group.heartbeat
    with suppress(RuntimeError):  # The store may have gone with rank 0.
        if not heartbeat.over:
            number = heartbeat.post(news, written)
            heartbeat.listen()
            group.channel.wait(lambda: heartbeat.over or heartbeat.written(number), BRIEF_WAIT, interruptible=False)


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
    end_process([member.pid for member in group.local_peers if some_remain and member.rank in also])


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
            group.channel.wait(lambda: heartbeat.over or store.check(["reported"]), 6 * BRIEF_WAIT, interruptible=False)
    group.progress.enter("finished")
    heartbeat.stop()
    if group.rank == 0:
        _wait_for_sign_offs(group, seconds)


def _wait_for_sign_offs(group: RankGroup, seconds: float) -> bool:
    def all_gone() -> bool:
        return group.heartbeat.signed_off() >= group.world_size - len(group.dead_local_peers())

    with suppress(RuntimeError):
        return group.channel.wait(all_gone, seconds, interruptible=False)
    return False
