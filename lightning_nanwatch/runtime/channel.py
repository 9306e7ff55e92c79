"""The second way for ranks to talk: the c10d store, which works when the process group is stuck or broken.

Everything but the per-step table goes this way. No wait here blocks inside the store: each polls, so that it can
time out and can notice that the run is over.
"""

import pickle
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from lightning_nanwatch.records.own_failure import RankLostError

_CHUNK = 4 << 20  # the store refuses values above 8 MB
PATIENCE = 1800.0  # seconds; torch's default for a collective


def default_store(prefix: str) -> dist.Store:
    """A connection of its own to the process group's store, so that no thread waits behind another's request."""
    store = dist.distributed_c10d._get_default_store()
    return dist.PrefixStore(prefix, store.clone() if hasattr(store, "clone") else store)


class Channel:
    """Args:
    interrupt: Called while waiting; it raises if there is no point in waiting on.
    """

    def __init__(self, store: dist.Store, rank: int, world_size: int, interrupt: Callable[[], None]) -> None:
        self.store, self.rank, self.world_size, self._interrupt = store, rank, world_size, interrupt
        self.waits = 0
        self._rounds: Counter[str] = Counter()

    def put(self, key: str, value: Any) -> None:
        data = pickle.dumps(value)
        chunks = [data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK)]
        for index, chunk in enumerate(chunks[1:], start=1):
            self.store.set(f"{key}#{index}", chunk)  # type: ignore[arg-type]
        self.store.set(key, len(chunks).to_bytes(4, "big") + chunks[0])  # type: ignore[arg-type]

    def _decode(self, key: str, head: bytes) -> Any:
        rest = [self.store.get(f"{key}#{index}") for index in range(1, int.from_bytes(head[:4], "big"))]
        return pickle.loads(b"".join([head[4:], *rest]))

    def peek(self, key: str) -> Any:
        """The value, or None if it is not there yet."""
        return self._decode(key, self.store.get(key)) if self.store.check([key]) else None

    def peek_ranks(self, key: str) -> list[Any]:
        """What each rank has put under ``key/RANK``, with None for those that have not."""
        keys = [f"{key}/{rank}" for rank in range(self.world_size)]
        if not self.store.check(keys):
            return [self.peek(each) for each in keys]
        return [self._decode(each, head) for each, head in zip(keys, self.store.multi_get(keys), strict=True)]

    def delete(self, key: str) -> None:
        index = 1
        while self.store.delete_key(f"{key}#{index}"):
            index += 1
        self.store.delete_key(key)

    def wait(self, ready: Callable[[], Any], seconds: float, interruptible: bool = True) -> bool:
        """Poll until ``ready()``. Returns False if the time ran out first."""
        self.waits += 1
        start, pause = time.monotonic(), 1e-4
        while not ready():
            if time.monotonic() - start > seconds:
                return False
            if interruptible:
                self._interrupt()
            time.sleep(pause)
            pause = min(pause * 1.3, 0.02 + self.world_size / 5000)
        return True

    def agree(self, label: str, value: Any, decide: Callable[[list[Any]], Any]) -> Any:
        """Every rank calls this with its value, and gets what ``decide`` made of all of them on rank 0."""
        self._rounds[label] += 1
        key = f"{label}/{self._rounds[label]}"
        self.put(f"{key}/{self.rank}", value)
        if self.rank != 0:
            self._await(label, [key])
            return self.peek(key)
        keys = [f"{key}/{rank}" for rank in range(self.world_size)]
        self._await(label, keys)
        result = decide(self.peek_ranks(key))
        self.put(key, result)
        for done in [*keys, f"{label}/{self._rounds[label] - 1}"]:
            self.delete(done)
        return result

    def _await(self, label: str, keys: list[str]) -> None:
        if not self.wait(lambda: self.store.check(keys), PATIENCE):
            raise RankLostError(f"Rank {self.rank} waited {PATIENCE:.0f} s for the other ranks ({label}).")
