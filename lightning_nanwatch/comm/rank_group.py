"""The ranks of one run, and the ways in which one of them compares what it sees with the others.

There are three ways, and all go through the store:

- ``agree`` waits for every rank. Use it only where the ranks have just waited for each other anyway.
- ``try_barrier`` waits a few seconds to learn whether they have. It is only for failures and for the end of the run.
- The ``mailbox`` never waits.
"""

import os
import socket
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightning_nanwatch.comm.channel import Channel
from lightning_nanwatch.comm.heartbeat import BRIEF_WAIT, Heartbeat
from lightning_nanwatch.comm.mailbox import Mailbox
from lightning_nanwatch.comm.peer_liveness import PeerLiveness
from lightning_nanwatch.comm.side_files import SideFiles
from lightning_nanwatch.comm.transfers import abort_collectives
from lightning_nanwatch.compat.collective_counts import collectives_made
from lightning_nanwatch.compat.distributed import default_store, timeout_of
from lightning_nanwatch.records.incident import NanWatchError
from lightning_nanwatch.records.internal_errors import InternalErrors, RankLostError
from lightning_nanwatch.records.progress import Progress
from lightning_nanwatch.utils.patches import Patches
from lightning_nanwatch.utils.processes import is_running, pause_at_exit, spare_descriptors

T = TypeVar("T")
R = TypeVar("R")
_BARRIER_SECONDS = 3.0


@dataclass(frozen=True)
class Placement:
    """This process's place in the run, as the training loop knows it."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    shard: int = 0  # Ranks with the same number read the same data by design, as under tensor parallelism.
    timeout: float = 1800.0  # This is the backend's time-out in seconds, unless the process group gives its own.
    run_id: str = ""  # With several ranks, it is the same on all of them, and differs from run to run.
    local_rank: int = 0
    node_rank: int = 0
    address: tuple[str, int] | None = None  # This is the host and the port of the rendezvous.


@dataclass(frozen=True)
class Member:
    """A rank that has not arrived yet has no process id."""

    rank: int
    host: str = ""
    device: str = ""
    pid: int = 0
    shard: int = 0


class RankGroup:
    """Closing ``patches`` stops the heartbeat, and lets go of the store and the process group.

    Args:
        meets: Every rank creates its group at the same time. Otherwise this one has only a store of its own, and knows
            no other rank, until a ``RollCall`` finds them.
    """

    def __init__(self, placement: Placement, progress: Progress, patches: Patches, meets: bool = True) -> None:
        self.placement = placement
        self.rank = placement.rank
        self.world_size = placement.world_size
        self.device = placement.device
        self.timeout = placement.timeout
        self.progress = progress
        self.errors = InternalErrors()
        self.own = Member(self.rank, socket.gethostname(), str(self.device), os.getpid(), placement.shard)
        self.members = [self.own if rank == self.rank else Member(rank) for rank in range(self.world_size)]
        self.local_peers: list[Member] = []
        self.is_alone = False
        self.is_cut_off = self.world_size > 1  # Its store is not that of the other ranks.
        self._barriers: Counter[str] = Counter()
        self._process_group: dist.ProcessGroup | None = None
        self.channel = Channel(dist.HashStore(), self.rank, self.world_size, self._keep_waiting)
        self._liveness = PeerLiveness(self.channel, progress)
        self.mailbox = Mailbox(self.channel, progress, self.errors)
        channel = Channel(self.channel.store, self.rank, self.world_size, lambda: None)
        self.heartbeat = Heartbeat(channel, progress, self.errors, self.collectives_made)
        self.heartbeat.tasks.append(lambda: None if self.heartbeat.over else self.mailbox.collect(channel))
        self.heartbeat.cut_off = self.cut_off
        patches.callback(self._release)
        if self.world_size > 1:
            pause_at_exit()
            # A rank that waits in gloo is freed when its peer leaves, but one that waits for NCCL is not.
            self.heartbeat.unblock = abort_collectives if self.device.type != "cpu" else None
            if meets:
                self._meet()
        self.heartbeat.start()
        patches.callback(self.heartbeat.stop)

    def _meet(self) -> None:
        store = default_store(f"nanwatch/{self.placement.run_id}")
        self.use_process_group()
        self.use_store(store, self.placement.run_id)
        members = self.channel.agree("members", self.own, list)
        self.heartbeat.channel.store = self._second_connection(store)
        self.use_members(members)

    def use_process_group(self) -> None:
        self._process_group = dist.group.WORLD
        self.timeout = timeout_of(self._process_group) or self.timeout
        self.channel.patience = max(self.channel.patience, self.timeout)

    def use_store(self, store: dist.Store, name: str) -> None:
        side_files = SideFiles.beside(store, name)
        for channel in (self.channel, self.heartbeat.channel):
            channel.store = store
            channel.side_files = side_files
        self.is_cut_off = False

    def use_members(self, members: list[Member]) -> None:
        # Containers can share a host name but not their process ids, so only processes visible now are followed.
        new = set(members) - set(self.members)
        self.local_peers += [each for each in members if each in new and self._is_visible(each)]
        self.members = members

    def _is_visible(self, member: Member) -> bool:
        return member.host == self.own.host and is_running(member.pid)

    def cut_off(self) -> None:
        """Stop using the ranks' store, because torch prints a long warning for each request to one that has gone."""
        self.heartbeat.channel.remove_latest()
        self.use_store(dist.HashStore(), "")
        self.is_cut_off = self.world_size > 1

    def _release(self) -> None:
        """A reference to rank 0's store would keep its port open after ``destroy_process_group``."""
        self.cut_off()
        self._process_group = None

    def _second_connection(self, store: dist.Store) -> dist.Store:
        """Open a connection for the heartbeat, so that it never waits behind a request of torch's. This is collective.

        A store that runs out of file descriptors leaves its clients waiting, so rank 0 first sees whether there is
        room. Under torchrun another process hosts the store, and holds one connection for each rank already.
        """
        outcome = "The heartbeats share torch's connection, so a hang during start-up may go unreported."
        if self.channel.agree("open files", None, lambda _: spare_descriptors() > 2 * self.world_size + 32):
            with self.errors.tolerated("connect to the store a second time", outcome):
                return store.clone()  # type: ignore[attr-defined]
        elif self.rank == 0:
            self.errors.warn_once("files", f"rank 0 is near its limit of open files; raise `ulimit -n`. {outcome}")
        return store

    def agree(self, label: str, look: Callable[[], T], decide: Callable[[dict[int, T]], R]) -> R | None:
        """Call ``look`` on every rank and ``decide`` on rank 0, and return the decision to all. This is collective.

        A rank whose ``look`` raises is left out, and a ``decide`` that raises gives None, so no rank is left waiting.
        """
        seen = []
        with self.errors.tolerated(f"examine {label}"):
            seen.append(look())

        def decide_safely(everyone: list[list[T] | None]) -> R | None:
            with self.errors.tolerated(f"judge {label}"):
                return decide({rank: each[0] for rank, each in enumerate(everyone) if each})
            return None

        self.raise_if_stopped()
        if self.world_size == 1 or self.is_alone:
            return decide_safely([*[None] * self.rank, seen])
        try:
            return self.channel.agree(label, seen, decide_safely)
        except dist.DistError as error:
            raise RankLostError(f"Rank {self.rank} lost contact with rank 0: {error}") from error

    def on_rank_0(self, label: str, do: Callable[[], R]) -> R | None:
        """Call ``do`` on rank 0, and return its result to all. This is collective."""
        return self.agree(label, lambda: None, lambda _: do())

    def gather(self, label: str, look: Callable[[], T]) -> dict[int, T]:
        """Return what ``look`` gives on each rank. This is collective."""
        return self.agree(label, look, dict) or {}

    def first(self, label: str, look: Callable[[], T | None]) -> T | None:
        """Return what ``look`` gives on the lowest rank where it gives anything. This is collective."""
        return next(filter(None, self.gather(label, look).values()), None)

    def share(self, label: str, source: int, make: Callable[[], T], readers: list[int]) -> T | None:
        """Give ``readers`` the value, which may be large, that ``source`` makes. This is collective.

        The other ranks get None, and so do the readers if ``make`` raises.
        """
        if self.is_alone:
            return self.gather(label, make).get(source) if source == self.rank and source in readers else None
        key = f"shared/{label}"
        self.agree(label, lambda: self.channel.put(key, make()) if self.rank == source else None, len)
        received: list[T | None] = []
        self.agree(label, lambda: received.append(self.channel.peek(key) if self.rank in readers else None), len)
        if self.rank == source:
            self.channel.delete(key)
        return received[0] if received else None

    def gather_available(
        self, label: str, value: T, seconds: float = 2.0, expected: Iterable[int] | None = None
    ) -> dict[int, T]:
        """Return the values of the ranks that call this within the time. Use it when some ranks may never call it.

        Args:
            expected: The ranks to wait for, if not all.
        """
        keys = [f"{label}/{rank}" for rank in expected or range(self.world_size)]
        values = []
        with suppress(RuntimeError):  # The store may have gone with rank 0.
            self.channel.put(f"{label}/{self.rank}", value)
            self.channel.wait(
                lambda: self.heartbeat.over or self.channel.store.check(keys), seconds, interruptible=False
            )
            values = self.channel.peek_ranks(label)
        return {rank: each for rank, each in enumerate(values) if each is not None} | {self.rank: value}

    def leave_latest(self, label: str, value: object) -> None:
        """Replace what this rank has left under this label. It waits for no rank."""
        with suppress(RuntimeError):  # The store may have gone with rank 0.
            self.channel.put_latest(f"{label}/{self.rank}", value)

    def read_latest(self, label: str, ranks: list[int]) -> dict[int, Any]:
        """What those of these ranks that have called ``leave_latest`` have left."""
        values = []
        with suppress(RuntimeError):
            values = self.channel.peek_all([f"{label}/{rank}" for rank in ranks])
        return {rank: each for rank, each in zip(ranks, values, strict=False) if each is not None}

    def wait_for_report(self) -> None:
        """Give the rank that reports why the run ends a few seconds to do so."""
        self.channel.wait(lambda: self.heartbeat.over, BRIEF_WAIT, interruptible=False)

    def try_barrier(self, label: str, seconds: float = _BARRIER_SECONDS) -> bool:
        """Return whether all ranks arrive within the time. Every rank that arrives gets the same answer.

        After True the ranks may call ``agree``, and must then call ``end_round``.
        """
        store = self.channel.store
        heartbeat = self.heartbeat
        answer = b"all" if self.world_size == 1 else b"some"
        if self.world_size > 1:
            self._barriers[label] += 1
            key = f"barrier/{label}/{self._barriers[label]}"
            with suppress(RuntimeError):  # The store may have gone with rank 0.
                if not heartbeat.over:
                    complete = store.add(f"{key}/count", 1) == self.world_size
                    if not complete:
                        self.channel.wait(lambda: heartbeat.over or store.check([key]), seconds, interruptible=False)
                    answer = store.compare_set(key, "", "all" if complete else "some")
        self.raise_if_stopped()
        return answer == b"all"

    def end_round(self) -> None:
        """Note that the ranks have finished judging together, so that none waits for another ``agree`` of this rank."""
        self.progress.decisions += 1
        self.channel.restart_rounds(self.progress.decisions)

    @contextmanager
    def together_if_possible(self, label: str) -> Iterator[None]:
        """Run the block with all ranks if they arrive within a few seconds, and otherwise alone."""
        together = self.try_barrier(f"{label}/{self.progress.point}")
        try:
            with self.alone(not together):
                yield
        finally:
            if together:
                self.end_round()

    @contextmanager
    def alone(self, is_alone: bool = True) -> Iterator[None]:
        """Run the block without the other ranks. ``agree`` uses only this rank, and reports go through the store."""
        before = self.is_alone
        self.is_alone = is_alone and self.world_size > 1
        try:
            yield
        finally:
            self.is_alone = before

    @property
    def present(self) -> list[int]:
        """The ranks that take part in ``agree``."""
        return [self.rank] if self.is_alone else list(range(self.world_size))

    def shard_ranks(self) -> list[int]:
        """One rank for each shard of the data."""
        return sorted({member.shard: member.rank for member in reversed(self.members)}.values())

    def claim(self, task: str) -> bool:
        """Return True on the first rank that asks for this task. Without the store, that is the lowest live rank."""
        with suppress(RuntimeError):
            is_first = self.heartbeat.channel.store.add(f"first/{task}", 1) == 1
            if not (is_first and self.is_cut_off):
                return is_first
        if self.placement.local_rank == 0 and not all(each.pid for each in self.members):
            return True  # The ranks have never met, so each node speaks for itself.
        return self.rank == min(set(range(self.world_size)) - set(self.dead_local_peers() or [0]), default=0)

    def collectives_made(self) -> int:
        return collectives_made(self._process_group)

    def raise_if_stopped(self) -> None:
        """Raise ``NanWatchError`` if another rank has stopped the run."""
        if self.heartbeat.stop_incident is not None:
            raise NanWatchError(self.heartbeat.stop_incident)

    def dead_local_peers(self) -> list[int]:
        return [member.rank for member in self.local_peers if not is_running(member.pid)]

    def _keep_waiting(self) -> list[int]:
        self.raise_if_stopped()
        if self.heartbeat.lost:
            raise RankLostError(f"Rank {self.rank} cannot go on: {self.heartbeat.lost}.")
        return self._liveness.poll(self.dead_local_peers) if self.heartbeat.is_alive() else []
