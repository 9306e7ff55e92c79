"""The processes of one command, which are a single one or those that ``torchrun`` started. They share only a store."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from lightning_nanwatch.comm.channel import Channel

T = TypeVar("T")

_TIMEOUT = timedelta(minutes=5)


def launched() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


class SetupError(Exception):
    """The processes or devices that were asked for are not there."""


def _meet() -> tuple[dist.Store, int, int]:
    try:
        return next(dist.rendezvous("env://", timeout=_TIMEOUT))
    except (dist.DistError, ValueError) as error:
        raise SetupError(f"RANK and MASTER_ADDR are set, but the processes could not meet: {error}") from error


@dataclass(frozen=True)
class Rendezvous:
    """Where child processes meet to form one process group."""

    name: str
    folder: str | None  # This is None if they meet in the launcher's store.

    @contextmanager
    def group(self, rank: int, members: Sequence[int], device: torch.device, limit: float) -> Iterator[dist.Store]:
        """Join the default group. Its timeout exceeds ``limit``, so that a hang is not reported as an error."""
        timeout = timedelta(seconds=2 * limit + 60)
        store: dist.Store
        if self.folder is None:
            store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timeout)
        else:
            store = dist.FileStore(os.path.join(self.folder, self.name.replace("/", "-")))
            if os.path.exists("/sys/class/net/lo"):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        store = dist.PrefixStore(self.name, store)
        store.set_timeout(timeout)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=store, rank=members.index(rank), world_size=len(members), timeout=timeout
        )
        yield store
        store.set(f"done/{rank}", "")  # All ranks wait here, as leaving early would break a transfer under way.
        for each in members:
            store.get(f"done/{each}")


class ProcessSet:
    """The command's processes. Every one of them must make the same calls in the same order."""

    index: int
    size: int

    def __init__(self, folder: str) -> None:
        self.launched, self._rendezvous_count, self._waits = launched(), 0, 0
        self._folder = None if self.launched else folder
        self._prefix = f"nanwatch/doctor/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        store, self.index, self.size = _meet() if self.launched else (dist.HashStore(), 0, 1)
        self._channel = Channel(dist.PrefixStore(self._prefix, store), self.index, self.size, lambda: None)

    def merge(self, own: dict[int, T], lag: float = 0) -> dict[int, T]:
        """Return the entries of all processes. The others may be ``lag`` seconds late. This is collective."""
        if lag:
            self._waits += 1
            store, key = self._channel.store, f"arrived/{self._waits}"
            store.add(key, 1)
            self._channel.wait(lambda: store.add(key, 0) >= self.size, lag)
        return self._channel.agree("merge", own, lambda all_: {k: v for each in all_ for k, v in each.items()})

    def rendezvous(self) -> Rendezvous:
        self._rendezvous_count += 1
        return Rendezvous(f"{self._prefix}/{self._rendezvous_count}", self._folder)

    def leave(self) -> None:
        """Wait until the first process has printed, because a launcher kills every process once one fails."""
        store = self._channel.store
        with suppress(RuntimeError):
            self.merge({})
            store.add("left", 1)
            if self.index == 0:
                self._channel.wait(lambda: store.add("left", 0) >= self.size, 10)


@contextmanager
def joined_processes() -> Iterator[ProcessSet]:
    with tempfile.TemporaryDirectory(prefix="nanwatch-") as folder:
        processes = ProcessSet(folder)
        try:
            yield processes
        except SetupError:
            processes.leave()
            raise
        processes.leave()
