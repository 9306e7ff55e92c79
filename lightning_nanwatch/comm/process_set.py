"""The processes of one command, which are a single one or those that ``torchrun`` started. They share only a store."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from lightning_nanwatch.comm.channel import PATIENCE, Channel
from lightning_nanwatch.comm.launcher import Job, Launcher, Outcome
from lightning_nanwatch.comm.rendezvous import Rendezvous

T = TypeVar("T")

_TORCHRUN_VARIABLES = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}


class SetupError(Exception):
    """The processes or devices that were asked for are not there."""


def _meet() -> tuple[dist.Store, int, int]:
    try:
        return next(dist.rendezvous("env://", timeout=timedelta(minutes=5)))
    except (dist.DistError, ValueError) as error:
        raise SetupError(f"RANK and MASTER_ADDR are set, but the processes could not meet: {error}") from error


class ProcessSet:
    """The command's processes. Every one of them must make the same calls in the same order."""

    index: int
    size: int

    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.under_torchrun = os.environ.keys() >= _TORCHRUN_VARIABLES
        self._groups = itertools.count()
        self._prefix = f"nanwatch-doctor-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        store, self.index, self.size = _meet() if self.under_torchrun else (dist.HashStore(), 0, 1)
        self._channel = Channel(dist.PrefixStore(self._prefix, store), self.index, self.size, lambda: None)

    def merge(self, own: dict[int, T], lag: float = 0) -> dict[int, T]:
        """Return the entries of all processes. The others may be ``lag`` seconds late."""
        self._channel.patience = PATIENCE + lag
        return self._channel.agree("merge", own, lambda all_: {k: v for each in all_ for k, v in each.items()})

    def gather(self, value: T) -> list[T]:
        return list(self.merge({self.index: value}).values())

    def run(self, jobs: Mapping[int, Job], limit: float, lag: float = 0) -> dict[int, Outcome]:
        """Run each rank's job, and return all outcomes. Under ``torchrun``, each process starts its own rank's."""
        own = {rank: job for rank, job in jobs.items() if rank == self.index or not self.under_torchrun}
        return self.merge(self.launcher.run(own, limit), lag)

    def rendezvous(self, members: Sequence[int], limit: float) -> Rendezvous:
        folder = None if self.under_torchrun else self.launcher.folder
        return Rendezvous(f"{self._prefix}-{next(self._groups)}", members, limit, folder)

    def leave(self) -> None:
        """Wait until the first process has printed, because ``torchrun`` kills every process once one fails."""
        store = self._channel.store
        with suppress(RuntimeError):
            self.merge({})
            store.add("left", 1)
            if self.index == 0:
                self._channel.wait(lambda: store.add("left", 0) >= self.size, 10)


@contextmanager
def joined_processes(launcher: Launcher) -> Iterator[ProcessSet]:
    processes = ProcessSet(launcher)
    try:
        yield processes
    except SetupError:
        processes.leave()
        raise
    processes.leave()
