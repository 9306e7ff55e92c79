"""Tells a rank that is waiting in the store whether the other ranks will still come."""

import time
from collections.abc import Callable

from lightning_nanwatch.comm.channel import Channel
from lightning_nanwatch.records.internal_errors import RankLostError
from lightning_nanwatch.records.progress import Progress

_LOST_AFTER = 300.0  # A rank on another host counts as lost after this many seconds without a heartbeat.


class PeerLiveness:
    """Reads the heartbeats. Rank 0 follows every rank's progress, and the other ranks follow only rank 0's."""

    def __init__(self, channel: Channel, progress: Progress) -> None:
        self._channel = channel
        self._progress = progress
        self._last_beats: dict[int, tuple[int, float]] = {}
        self._next_poll = 0.0

    def poll(self, dead_local_peers: Callable[[], list[int]]) -> list[int]:
        """Return the ranks that have gone on and will not come, and raise if one has died. It checks once a second."""
        channel = self._channel
        now = time.monotonic()
        if now < self._next_poll:
            return []
        self._next_poll = now + 1 + channel.world_size / 1000
        everyone = channel.peek_ranks("progress") if channel.rank == 0 else []
        seen = {rank: each for rank, each in enumerate(everyone or [channel.peek("progress/0")]) if each}
        finished = [rank for rank, each in seen.items() if each.finished]
        silent = [rank for rank in dead_local_peers() if rank not in finished]
        for rank, progress in enumerate(everyone):
            beat = progress.beat if progress else 0
            if self._last_beats.get(rank, (None,))[0] != beat:
                self._last_beats[rank] = beat, now
            elif now - self._last_beats[rank][1] > _LOST_AFTER and rank not in finished:
                silent.append(rank)
        if silent:
            raise RankLostError(f"Rank {channel.rank} cannot go on: rank {silent[0]} has exited.")
        return [rank for rank, each in seen.items() if each.finished or each.decisions > self._progress.decisions]
