"""Finds out whether the other ranks have gone on to a batch that this rank will never join.

A rank asks only where it would wait for the others in any case: just before a collective, or at the end of its run.
It must ask before the collective, because gloo hangs or aborts the process when two different collectives meet.
"""

import time
from contextlib import suppress

from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.records.progress import Progress


class EarlyEnd:
    def __init__(self, group: RankGroup) -> None:
        self._group = group
        self._left_behind: list[int] = []
        self._next_read = 0.0

    def ranks_left_behind(self, key: str, seconds: float) -> list[int] | None:
        """Wait until every rank has asked with this ``key``, or has gone on to another batch.

        Returns:
            The ranks that asked, if it is certain that another has gone on and needs them. The list is empty if all
            ranks asked, and the result is None if the time ran out before anything was certain.
        """
        group, store = self._group, self._group.channel.store
        group.progress.waits_at, self._left_behind = key, []
        self._next_read = time.monotonic() + group.heartbeat.interval
        everyone = False

        def settled() -> bool:
            nonlocal everyone
            if group.heartbeat.over:
                return True
            accounted_for = self._read_heartbeats(key)
            # The count is read last, because a rank may ask and then go on at once.
            everyone = store.add(key, 0) >= group.world_size
            return everyone or accounted_for

        with suppress(RuntimeError):  # The store may have gone with rank 0.
            if not group.heartbeat.over:
                store.add(key, 1)
                group.channel.wait(settled, seconds, interruptible=False)
        group.raise_if_stopped()
        return [] if everyone else self._left_behind or None

    def _read_heartbeats(self, key: str) -> bool:
        """Return whether some ranks have gone on and all others wait here. It reads once in a heartbeat interval."""
        group, own = self._group, self._group.progress
        if time.monotonic() < self._next_read:
            return False
        self._next_read = time.monotonic() + group.heartbeat.interval
        peers = [each or Progress() for each in group.channel.peek_ranks("progress")]
        waiting = [rank for rank, each in enumerate(peers) if rank == group.rank or each.waits_at == key]
        ahead = [each for each in peers if each.position > own.position and each.waits_at != key]
        made = group.collectives_made()
        if any(each.needs_peers and each.went_on_after(own.position, made) for each in ahead):
            self._left_behind = waiting
        return bool(self._left_behind) and len(waiting) + len(ahead) == group.world_size
