"""Holds the values that are replaced again and again, for a store in a file. Such a store only ever appends."""

import os
import threading
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import torch.distributed as dist


def without_prefixes(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


class SideFiles:
    """One small file for each key, beside the store's own, where every rank can read it."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._written: set[Path] = set()
        self._latest: dict[str, bytes] = {}
        self._is_resting = False
        self._lock = threading.Lock()

    @classmethod
    def beside(cls, store: dist.Store, run_id: str) -> "SideFiles | None":
        """Return None unless this store is in a file."""
        store = without_prefixes(store)
        return cls(f"{store.path}.nanwatch-{run_id}") if isinstance(store, dist.FileStore) else None  # type: ignore[attr-defined]

    def _path(self, key: str) -> Path:
        return Path(f"{self._prefix}.{quote(key, safe='')}")

    def write(self, key: str, data: bytes) -> None:
        path = self._path(key)
        scratch = Path(f"{path}.{os.getpid()}.{threading.get_ident()}")
        with self._lock, suppress(OSError):  # On a full disk, the last value stays.
            if not self._is_resting:
                self._written |= {path, scratch}
                self._latest[key] = data
                scratch.write_bytes(data)
                scratch.replace(path)

    def rest(self, is_resting: bool) -> dict[str, bytes]:
        """Stop writing, or begin again. On stopping, return what was last written under each key."""
        with self._lock:
            self._is_resting = is_resting
            if not is_resting:
                return {}
            latest = self._latest
            self._latest = {}
            return latest

    def read(self, key: str) -> bytes | None:
        with suppress(OSError):
            return self._path(key).read_bytes()
        return None

    def remove(self) -> None:
        """Remove what this rank has written."""
        while self._written:
            with suppress(OSError):
                self._written.pop().unlink()
