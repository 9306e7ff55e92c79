"""Finds out from the heartbeats whether the other ranks have gone on to something that this rank will never join.

A rank asks only where it would wait for the others in any case: just before a collective, or at the end of its run.
It must ask before the collective, because gloo hangs or aborts the process when two different collectives meet.
"""

import time
from collections.abc import Callable
from contextlib import suppress

from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.records.progress import Progress


def ranks_left_behind(group: RankGroup, key: str, seconds: float) -> list[int] | None:
    """Wait until every rank has asked with this ``key``, or has gone on to another batch.

    Returns:
        The ranks that asked, if it is certain that another has gone on and needs them. The list is empty if all
        ranks asked, and the result is None if the time ran out before anything was certain.
    """
    own = group.progress
    store = group.channel.store
    own.waits_at = key
    left_behind: list[int] = []

    def are_accounted_for(peers: list[Progress]) -> bool:
        waiting = [rank for rank, each in enumerate(peers) if rank == group.rank or each.waits_at == key]
        ahead = [each for each in peers if each.position > own.position and each.waits_at != key]
        made = group.collectives_made()
        if any(each.needs_peers and each.went_on_after(own.position, made) for each in ahead):
            left_behind[:] = waiting
        return bool(left_behind) and len(waiting) + len(ahead) == group.world_size

    have_all_asked = False
    with suppress(RuntimeError):  # The store may have gone with rank 0.
        if not group.heartbeat.over:
            store.add(key, 1)
            have_all_asked = _wait(group, lambda: store.add(key, 0) >= group.world_size, are_accounted_for, seconds)
    group.raise_if_stopped()
    return [] if have_all_asked else left_behind or None


def is_a_peer_ahead(group: RankGroup, label: str, collectives: int) -> bool:
    """Wait until all ranks have given a value for ``label``, or return True once one has begun more collectives."""
    keys = [f"{label}/{rank}" for rank in range(group.world_size)]
    is_ahead = False

    def read(peers: list[Progress]) -> bool:
        nonlocal is_ahead
        is_ahead = any(each.collectives > collectives for each in peers)
        return is_ahead

    have_all_come = _wait(group, lambda: group.channel.store.check(keys), read, group.timeout, interruptible=True)
    return is_ahead and not have_all_come


def _wait(
    group: RankGroup,
    have_all_come: Callable[[], bool],
    is_settled: Callable[[list[Progress]], bool],
    seconds: float,
    interruptible: bool = False,
) -> bool:
    """Return whether all ranks have come. The wait also ends if ``is_settled`` says so of the heartbeats."""
    next_read = time.monotonic() + group.heartbeat.interval
    have_come = False

    def is_over() -> bool:
        nonlocal next_read, have_come
        if group.heartbeat.over:
            return not interruptible
        settled = False
        if time.monotonic() >= next_read:
            next_read = time.monotonic() + group.heartbeat.interval
            settled = is_settled([each or Progress() for each in group.channel.peek_ranks("progress")])
        have_come = have_all_come()  # This is read last, because a rank may come and then go on at once.
        return have_come or settled

    group.channel.wait(is_over, seconds, interruptible)
    return have_come


def announce_finish(group: RankGroup, progress: Progress) -> None:
    """Tell the ranks that are still at work where this one has finished, in case they go on to another batch."""
    with suppress(RuntimeError):
        if not group.heartbeat.over:
            group.heartbeat.post((group.rank, progress))


def finished_before(group: RankGroup) -> dict[int, Progress]:
    """The ranks that have announced their finish at an earlier batch than this rank's."""
    return {rank: each for rank, each in group.heartbeat.finished.items() if each.position < group.progress.position}
