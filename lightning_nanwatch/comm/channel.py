"""Sends values between ranks through the c10d store, which works even when the process group is stuck or broken.

Everything except the table of each step goes this way. Every wait polls the store instead of blocking in it, so that it
can time out and can notice that the run is over.
"""

import pickle
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from lightning_nanwatch.comm.side_files import SideFiles
from lightning_nanwatch.compat.distributed import has_store
from lightning_nanwatch.records.internal_errors import RankLostError

_CHUNK = 4 << 20  # The store refuses values above 8 MB.
PATIENCE = 1800.0  # This is torch's default time-out for a collective, in seconds.


def can_reach_ranks() -> bool:
    """Whether this process has a process group with other ranks in it, and torch lets us at its store."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 and has_store()


class Channel:
    """One rank's access to the store.

    ``interrupt`` is called repeatedly during a wait. It raises if the wait is pointless, and it may return the ranks
    that have gone on and will not come.
    """

    def __init__(
        self, store: dist.Store, rank: int, world_size: int, interrupt: Callable[[], list[int] | None]
    ) -> None:
        self.store = store
        self.rank = rank
        self.world_size = world_size
        self._interrupt = interrupt
        self.patience = PATIENCE
        self._series = 0
        self._round = 0
        self._last_result = ""
        self.side_files: SideFiles | None = None

    def restart_rounds(self, series: int) -> None:
        """Restart the count of calls to ``agree``, so that a rank that has missed one matches the others again."""
        self._series = series
        self._round = 0

    def put(self, key: str, value: object) -> None:
        data = pickle.dumps(value)
        chunks = [data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK)]
        for index, chunk in enumerate(chunks[1:], start=1):
            self.store.set(f"{key}#{index}", chunk)  # type: ignore[arg-type]
        self.store.set(key, len(chunks).to_bytes(4, "big") + chunks[0])  # type: ignore[arg-type]

    def put_latest(self, key: str, value: object) -> None:
        """Put a value that will be replaced many times, so that a store in a file does not grow with each."""
        if self.side_files is None:
            self.put(key, value)
        else:
            self.side_files.write(key, pickle.dumps(value))

    def rest(self, is_resting: bool) -> None:
        """Leave no file beside the store between runs, since a process may then exit without its exit handlers.

        The latest values move into the store, and later ones are dropped until the rest ends.
        """
        if self.side_files is not None:
            for key, data in self.side_files.rest(is_resting).items():
                self.put(key, pickle.loads(data))
            if is_resting:
                self.side_files.remove()

    def remove_latest(self) -> None:
        """Clean up after ``put_latest``. Readers then get whatever ``put`` has left under those keys."""
        if self.side_files is not None:
            self.side_files.remove()

    def _decode(self, key: str, head: bytes) -> Any:
        rest = [self.store.get(f"{key}#{index}") for index in range(1, int.from_bytes(head[:4], "big"))]
        return pickle.loads(b"".join([head[4:], *rest]))

    def peek(self, key: str) -> Any:
        """Return the value, or None if it is not there yet."""
        if self.side_files is not None and (data := self.side_files.read(key)) is not None:
            return pickle.loads(data)
        return self._decode(key, self.store.get(key)) if self.store.check([key]) else None

    def peek_ranks(self, key: str) -> list[Any]:
        """What each rank has put under ``key/RANK``, with None for those that have not."""
        return self.peek_all([f"{key}/{rank}" for rank in range(self.world_size)])

    def peek_all(self, keys: list[str]) -> list[Any]:
        if not (keys and self.store.check(keys)):
            return [self.peek(each) for each in keys]
        return [self._decode(each, head) for each, head in zip(keys, self.store.multi_get(keys), strict=True)]

    def delete(self, key: str) -> None:
        index = 1
        while self.store.check([f"{key}#{index}"]):  # A FileStore's `delete_key` returns True for any key.
            self.store.delete_key(f"{key}#{index}")
            index += 1
        self.store.delete_key(key)

    def wait(self, ready: Callable[[], bool], seconds: float, interruptible: bool = True) -> bool:
        """Poll until ``ready()`` is true. Return False if the time runs out first."""
        start = time.monotonic()
        pause = 1e-4
        while not ready():
            if time.monotonic() - start > seconds:
                return False
            if interruptible:
                self._interrupt()
            time.sleep(pause)
            pause = min(pause * 1.3, 0.02 + self.world_size / 5000)
        return True

    def agree(self, label: str, value: object, decide: Callable[[list[Any]], Any]) -> Any:
        """Send ``value`` to rank 0, and return what ``decide`` makes of all the values there. This is collective.

        A rank that has gone on without calling it has None for its value. If that is rank 0, the result is None.
        """
        self._round += 1
        key = f"round/{self._series}/{self._round}"
        self.put(f"{key}/{self.rank}", (label, value))
        if self.rank != 0:
            self._await(label, {0: key})
            return _labelled(label, self.peek(key))
        keys = {rank: f"{key}/{rank}" for rank in range(self.world_size)}
        self._await(label, keys)
        result = decide([_labelled(label, each) for each in self.peek_ranks(key)])
        self.put(key, (label, result))
        for done in [*keys.values(), self._last_result or f"{key}/0"]:
            self.delete(done)
        self._last_result = key
        return result

    def _await(self, label: str, keys: dict[int, str]) -> None:
        """Wait for the key of each rank that is still to come."""
        keys = dict(keys)

        def ready() -> bool:
            if not keys or self.store.check(list(keys.values())):
                return True
            for rank in self._interrupt() or ():
                keys.pop(rank, None)
            return False

        if not self.wait(ready, self.patience, interruptible=False):
            raise RankLostError(f"Rank {self.rank} waited {self.patience:.0f} s for the other ranks ({label}).")


def _labelled(label: str, entry: tuple[str, Any] | None) -> Any:
    return entry[1] if entry is not None and entry[0] == label else None
