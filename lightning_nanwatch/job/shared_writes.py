"""Finds ranks that ``torch.save`` to one file at the same time."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch.serialization

from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.compat.tensors import CHECK_SAVED_FILE
from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident, name_ranks
from lightning_nanwatch.records.user_code import calling_line, code_at, short
from lightning_nanwatch.replay.replay_mode import is_rerunning
from lightning_nanwatch.reporting.responder import Responder
from lightning_nanwatch.utils.fingerprint import text_hash
from lightning_nanwatch.utils.patches import Patches

_MOST_FROM_ONE_LINE = 16  # A line that fills a cache may save a million files.
_LOCKS = Path("/proc/locks")
_OTHERS_WAIT = 1.0  # The rank that reports waits this many seconds to learn of further writers.


class SharedWrites:
    """Two writes are at the same time if no collective lies between them, and no file lock is held."""

    def __init__(self, group: RankGroup, responder: Responder, patches: Patches) -> None:
        self._group = group
        self._responder = responder
        self._saves: Counter[object] = Counter()
        self._posted: set[str] = set()
        patches.wrap(torch.serialization, CHECK_SAVED_FILE, self._before_save)

    def _before_save(self, original: Callable[[object], None], file: object) -> None:
        original(file)
        group = self._group
        is_rank = os.getpid() == group.own.pid  # A loader's worker inherits this wrap.
        if is_rank and not (group.is_cut_off or group.heartbeat.over or is_rerunning()):
            with group.errors.tolerated("compare the files that the ranks save"), suppress(RuntimeError, OSError):
                self._compare(file if isinstance(file, (str, os.PathLike)) else getattr(file, "name", None))

    def _compare(self, name: object) -> None:
        if not isinstance(name, (str, os.PathLike)):
            return
        line = calling_line()
        self._saves[line] += 1
        path = Path(os.path.realpath(name))
        if self._saves[line] > _MOST_FROM_ONE_LINE or (path.exists() and not path.is_file()):
            return
        group = self._group
        folder = path.parent.stat()  # Containers may share a host name and a path, and yet not the folder.
        identity = group.own.host, folder.st_dev, folder.st_ino, path.name, group.collectives_made()
        key = f"saved/{text_hash(repr(identity))}"
        if key in self._posted:
            return
        self._posted.add(key)
        store = group.channel.store
        store.append(f"{key}/ranks", f"{group.rank} ")  # type: ignore[attr-defined]
        if store.add(key, 1) == 2 and not _holds_a_file_lock() and group.claim(f"shared write/{line}"):
            on_host = sum(each.host == group.own.host for each in group.members)
            group.channel.wait(lambda: store.add(key, 0) >= on_host, _OTHERS_WAIT, interruptible=False)
            ranks = sorted(map(int, store.get(f"{key}/ranks").split()))
            self._responder.tell(shared_write(ranks, path, line))


def _holds_a_file_lock() -> bool:
    held = _LOCKS.read_text().splitlines() if _LOCKS.exists() else []
    return any(line.split()[3:5] == ["WRITE", str(os.getpid())] for line in held)


def shared_write(ranks: list[int], path: Path, line: tuple[str, int] | None) -> Incident:
    evidence = Evidence(
        found=f"{name_ranks(ranks)} each call torch.save on {path}, with no collective in between",
        origin=line and f"{short(*line)}\n    {code_at(*line)}".rstrip(),
        effect="the file may be corrupt, or hold the state of whichever rank came last",
        remedy="save on rank 0 only, and call barrier() before any rank reads the file. Or put the rank in its name",
    )
    source = short(*line) if line else None
    return Incident(
        "shared_write", "Several ranks write one file", ranks, path=str(path), source=source, evidence=evidence
    )
