"""While a rank waits for the others in the store: will they still come?"""

import time
from collections.abc import Callable
from typing import Any

from lightning_nanwatch.records.incident import name_ranks
from lightning_nanwatch.records.own_failure import RankLostError
from lightning_nanwatch.records.ranks import Progress
from lightning_nanwatch.runtime.channel import Channel

_SILENCE = 300.0  # seconds without a heartbeat after which a rank on another host counts as lost


class RollCall:
    """Rank 0 looks at every rank's progress, and the others at rank 0's."""

    def __init__(self, trainer: Any, channel: Channel, progress: Progress) -> None:
        self._trainer, self._channel, self._progress = trainer, channel, progress
        self._last_beats: dict[int, tuple[int, float]] = {}
        self._next, self._parted_in = 0.0, -1
        #: Called with the ranks that have ``should_stop`` set, this one among them, when the others train on.
        self.on_stopping_alone: Callable[[list[int]], None] = lambda ranks: None

    def take(self, dead_neighbours: Callable[[], list[int]]) -> None:
        """Raise if a rank has gone, or has gone another way. It looks about once a second."""
        channel, now = self._channel, time.monotonic()
        if now < self._next:
            return
        self._next = now + 1 + channel.world_size / 1000
        everyone = channel.peek_ranks("progress") if channel.rank == 0 else []
        seen = everyone or [channel.peek("progress/0")]
        finished = [rank for rank, each in enumerate(seen) if each and each.finished]
        self._notice_parting(finished)
        silent = [rank for rank in dead_neighbours() if rank not in finished]
        for rank, progress in enumerate(everyone):
            beat = progress.beat if progress else 0
            if self._last_beats.get(rank, (None,))[0] != beat:
                self._last_beats[rank] = beat, now
            elif now - self._last_beats[rank][1] > _SILENCE:
                silent.append(rank)
        if silent:
            raise RankLostError(f"Rank {channel.rank} cannot go on: rank {silent[0]} has exited.")

    def _notice_parting(self, stopped: list[int]) -> None:
        """Ranks that disagree on ``should_stop`` never come to the same wait.

        A peer may also move on just as a wait ends, so it must be seen twice within one wait.
        """
        channel, fetches = self._channel, self._progress.fetches
        after = self._trainer.should_stop and channel.peek(f"progress/{(channel.rank + 1) % channel.world_size}")
        if not (stopped or (after and after.fetches > fetches)):
            return
        if self._parted_in != channel.waits:
            self._parted_in = channel.waits
            return
        if not stopped:
            everyone = channel.peek_ranks("progress")
            stopped = [rank for rank, each in enumerate(everyone) if each and each.fetches <= fetches]
            self.on_stopping_alone(stopped)
        raise RankLostError(f"Only {name_ranks(stopped)} stopped training. Set trainer.should_stop on every rank.")
