"""The ranks' meeting at the end of their data, which finds a rank whose data ends first.

It must come before the rank enters a collective that the others will not: before its last batch if it knows that the
batch is the last, since that one is synchronised even in the middle of an accumulation window.
"""

import time

from lightning_nanwatch.runtime.channel import PATIENCE
from lightning_nanwatch.runtime.run import Run


class EpochMeeting:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._key = "end"
        self._next_look = 0.0

    def attend(self, before_last_batch: bool) -> list[int]:
        """Wait until all ranks end at this batch, and return none; or until some go on, and return those that end."""
        run, store = self._run, self._run.channel.store
        previous, self._key = self._key, f"end/{run.progress.passes}/{run.progress.batches}"
        self._next_look = time.monotonic() + run.pulse.interval
        ended: list[int] = []

        def settled() -> bool:
            if store.add(self._key, 0) >= run.world_size:
                return True
            ended[:] = self._left_behind(before_last_batch)
            return bool(ended)

        store.add(self._key, 1)
        run.channel.wait(settled, PATIENCE)
        if run.rank == 0:
            store.delete_key(previous)
        return ended

    def _left_behind(self, before_last_batch: bool) -> list[int]:
        run, own = self._run, self._run.progress
        if time.monotonic() < self._next_look:
            return []
        self._next_look = time.monotonic() + run.pulse.interval
        peers = [each for each in run.channel.peek_ranks("progress") if each and each.passes == own.passes]
        level = [each.batches == own.batches for each in peers]
        ends = [same and each.ending for same, each in zip(level, peers, strict=True)]
        ahead = sum(each.batches > own.batches for each in peers) + before_last_batch * (sum(level) - sum(ends))
        return [rank for rank, end in enumerate(ends) if end] if 0 < ahead == run.world_size - sum(ends) else []
