"""One rank's view of one ``fit``, ``validate``, ``test`` or ``predict``, and how it reaches the other ranks."""

import os
import socket
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import torch.distributed as dist

from lightning_nanwatch.capture.fsdp import data_shard
from lightning_nanwatch.comm.channel import Channel, default_store
from lightning_nanwatch.comm.heartbeat import BRIEF_WAIT, Heartbeat
from lightning_nanwatch.comm.mailbox import Mailbox
from lightning_nanwatch.comm.peer_liveness import PeerLiveness
from lightning_nanwatch.records.incident import Incident, NanWatchError
from lightning_nanwatch.records.internal_errors import InternalErrors, RankLostError
from lightning_nanwatch.records.progress import Progress
from lightning_nanwatch.trainer.support import support_for
from lightning_nanwatch.utils.patches import Patches
from lightning_nanwatch.utils.processes import end_process, exit_gently, is_running
from lightning_nanwatch.utils.tensors import is_sharded

T = TypeVar("T")
R = TypeVar("R")

MEETING = 3.0  # seconds for which a rank with a failure waits to learn whether the others have come to the same point


def backend_timeout(trainer: Any) -> float:
    timeout = getattr(trainer.strategy, "_timeout", None)
    return timeout.total_seconds() if timeout is not None else 1800.0


@dataclass(frozen=True)
class Member:
    rank: int
    host: str
    device: str
    pid: int
    shard: int


class Run:
    """Creating one is collective. ``patches`` undoes everything when the run ends.

    There are three ways to reach the other ranks. ``agree`` waits for all of them, so it is only for places where DDP
    or Lightning has just made every rank wait, or after ``meet`` has found them all. ``meet`` waits a few seconds, and
    is only for failures and the end of the run. The ``mailbox`` never waits.
    """

    def __init__(self, trainer: Any, patches: Patches) -> None:
        self.trainer, self.module, self.patches = trainer, trainer.lightning_module, patches
        self.device = trainer.strategy.root_device
        connected = trainer.world_size > 1 and dist.is_available() and dist.is_initialized()
        self.rank: int = trainer.global_rank if connected else 0
        self.world_size: int = trainer.world_size if connected else 1
        self.support = support_for(trainer, connected, any(map(is_sharded, self.module.parameters())))
        self.sharded = self.support.sharded
        self.log_dir = str(trainer.log_dir or trainer.default_root_dir)
        if trainer.global_rank != self.rank:  # each process that is watched alone writes for itself
            self.log_dir = os.path.join(self.log_dir, f"process_{trainer.global_rank}")
        self.errors = InternalErrors()
        self.progress = Progress(step=trainer.global_step, epoch=trainer.current_epoch)
        self.members: list[Member] = []
        self.is_alone = False
        self._meetings: Counter[str] = Counter()
        self._group: Any = dist.group.WORLD if connected else None

        if connected:
            exit_gently()
        prefix = f"nanwatch/{trainer.strategy.broadcast(uuid.uuid4().hex)}"
        stores = [default_store(prefix) for _ in range(2)] if connected else [dist.HashStore()] * 2
        self.channel = Channel(stores[0], self.rank, self.world_size, self._keep_waiting)
        self.channel.patience = max(self.channel.patience, backend_timeout(trainer))
        self.peer_liveness = PeerLiveness(self.channel, self.progress)
        self.mailbox = Mailbox(self.channel, self.progress, self.errors)
        self.heartbeat = Heartbeat(
            Channel(stores[1], self.rank, self.world_size, lambda: None),
            self.rank,
            self.progress,
            interval=0.25 + self.world_size / 500,
            give_up=end_process,
        )
        self.heartbeat.tasks.append(
            lambda: None if self.heartbeat.over else self.mailbox.collect(self.heartbeat.channel)
        )
        self.heartbeat.start()
        patches.callback(self.heartbeat.stop)
        own = Member(self.rank, socket.gethostname(), str(self.device), os.getpid(), data_shard(trainer))
        self.members = self.channel.agree("members", own, list)
        # Containers can share a host name and not their process ids, so only those seen alive now are checked later.
        self.local_peers = [m for m in self.members if m.host == own.host and m != own and is_running(m.pid)]

    def agree(self, label: str, look: Callable[[], T], decide: Callable[[dict[int, T]], R]) -> R | None:
        """All ranks call this. Each looks at its own state, rank 0 decides from what they saw, all get the decision.

        A rank whose look fails is left out, and a decision that fails is None, so no rank is left waiting.
        """
        seen = []
        with self.errors.tolerated(f"examine {label}"):
            seen.append(look())

        def decide_safely(everyone: list[list[T] | None]) -> R | None:
            with self.errors.tolerated(f"judge {label}"):
                return decide({rank: each[0] for rank, each in enumerate(everyone) if each})
            return None

        self.check()
        if self.world_size == 1 or self.is_alone:
            return decide_safely([*[None] * self.rank, seen])
        try:
            return self.channel.agree(label, seen, decide_safely)
        except dist.DistError as error:
            raise RankLostError(f"Rank {self.rank} lost contact with rank 0: {error}") from error

    def gather(self, label: str, look: Callable[[], T]) -> dict[int, T]:
        return self.agree(label, look, dict) or {}

    def share(self, label: str, source: int, make: Callable[[], T], readers: list[int]) -> T | None:
        """All ranks call this. ``readers`` get what ``source`` makes, which may be large, or None if it could not."""
        if self.is_alone:
            return self.gather(label, make).get(source) if source == self.rank and source in readers else None
        key = f"shared/{label}"
        self.agree(label, lambda: self.channel.put(key, make()) if self.rank == source else None, len)
        received: list[Any] = []
        self.agree(label, lambda: received.append(self.channel.peek(key) if self.rank in readers else None), len)
        if self.rank == source:
            self.channel.delete(key)
        return received[0] if received else None

    def meet(self, label: str, seconds: float = MEETING) -> bool:
        """Whether all ranks come here within the time. Every rank that comes gets the same answer.

        After True they may call ``agree``, and must end with ``part``. It never fails the run by itself.
        """
        store, answer = self.channel.store, b"all"
        if self.world_size > 1:
            self._meetings[label] += 1
            key, answer = f"meeting/{label}/{self._meetings[label]}", b"some"
            with suppress(RuntimeError):  # the store may have gone with rank 0
                if not self.heartbeat.over:
                    complete = store.add(f"{key}/count", 1) == self.world_size
                    if not complete:
                        self.channel.wait(
                            lambda: self.heartbeat.over or store.check([key]), seconds, interruptible=False
                        )
                    answer = store.compare_set(key, "", "all" if complete else "some")
        self.check()
        return answer == b"all"

    def part(self) -> None:
        """Note that the ranks have finished judging together, after an exchange or a meeting."""
        self.progress.decisions += 1
        self.channel.restart_rounds(self.progress.decisions)

    @property
    def here(self) -> str:
        """A name for this point of the run, which is the same on all ranks that are at it."""
        return f"{self.progress.position}/{self.progress.exchanges}"

    @contextmanager
    def meeting(self, label: str) -> Iterator[None]:
        """Go on with all ranks if they come here within a few seconds, and otherwise alone."""
        together = self.meet(f"{label}/{self.here}")
        try:
            with self.alone(not together):
                yield
        finally:
            if together:
                self.part()

    @contextmanager
    def alone(self, is_alone: bool = True) -> Iterator[None]:
        """Inside, this rank decides by itself: ``agree`` hears only from it, and its reports go through the store."""
        before, self.is_alone = self.is_alone, is_alone and self.world_size > 1
        try:
            yield
        finally:
            self.is_alone = before

    @property
    def present(self) -> list[int]:
        """The ranks that take part in ``agree``."""
        return [self.rank] if self.is_alone else list(range(self.world_size))

    def collectives_made(self, group: Any = None) -> int:
        """How many this rank has begun in a process group, or 0 if the backend does not count them."""
        try:
            return int((group or self._group)._get_sequence_number_for_group())
        except (AttributeError, RuntimeError):
            return 0

    def check(self) -> None:
        """Raise if another rank has stopped the run."""
        if self.heartbeat.stop_incident is not None:
            raise NanWatchError(self.heartbeat.stop_incident)

    def gather_available(self, label: str, note: T, seconds: float = 2.0) -> dict[int, T]:
        """The notes of the ranks that have come here, when this one cannot know whether the others will."""
        notes = []
        with suppress(RuntimeError):  # the store may have gone with rank 0
            self.channel.put(f"{label}/{self.rank}", note)
            self.channel.wait(lambda: None not in self.channel.peek_ranks(label), seconds, interruptible=False)
            notes = self.channel.peek_ranks(label)
        return {rank: each for rank, each in enumerate(notes) if each is not None} | {self.rank: note}

    def begin_evaluation_batch(self, batch_idx: int) -> None:
        self.check()
        self.progress.batch_idx = batch_idx
        self.progress.enter("evaluation")

    @staticmethod
    def is_communication_error(error: BaseException) -> bool:
        """Whether this is what a rank sees when another has gone. gloo raises a plain ``RuntimeError``."""
        signs = ("gloo", "nccl", "connection", "process group", "aborted")
        plain = isinstance(error, (RuntimeError, ValueError)) and any(sign in str(error).lower() for sign in signs)
        return plain or isinstance(error, (dist.DistError, RankLostError))

    def dead_local_peers(self) -> list[int]:
        return [member.rank for member in self.local_peers if not is_running(member.pid)]

    def _keep_waiting(self) -> list[int]:
        self.check()
        if self.heartbeat.lost:
            raise RankLostError(f"Rank {self.rank} cannot go on: {self.heartbeat.lost}.")
        return self.peer_liveness.take(self.dead_local_peers) if self.members else []

    @property
    def rank_0_listens(self) -> bool:
        return self.heartbeat.lost is None and 0 not in self.heartbeat.finished

    def tell_finished(self, progress: Progress) -> None:
        """Tell the ranks that are still at work where this one has finished, in case they go on to another batch."""
        with suppress(RuntimeError):
            if not self.heartbeat.over:
                self.heartbeat.post((self.rank, progress))

    def tell(self, news: Incident | str, written: bool = False) -> None:
        """From this rank alone, have rank 0 write an incident, or tell every rank why this one is leaving."""
        heartbeat = self.heartbeat
        with suppress(RuntimeError):  # the store may have gone with rank 0
            if not heartbeat.over:
                number = heartbeat.post(news, written)
                heartbeat.listen()
                self.channel.wait(lambda: heartbeat.over or heartbeat.written(number), BRIEF_WAIT, interruptible=False)

    def claim(self, deed: str) -> bool:
        """True on one rank only, of those that ask. Without the store, that is the lowest that is not known dead."""
        with suppress(RuntimeError):
            return self.heartbeat.channel.store.add(f"first/{deed}", 1) == 1
        return self.rank == min(set(range(self.world_size)) - set(self.dead_local_peers() or [0]), default=0)

    def end_processes(self, also: list[int]) -> NoReturn:
        """Exit from any thread. Of the ranks in ``also``, those on this host are killed if some rank did not hear."""
        patience = 3 * self.heartbeat.interval + 1
        unheard = not self._await_sign_offs(patience)
        if self.rank == 0:  # it may have launched the others, and they take their loader workers along
            self.channel.wait(
                lambda: len(self.dead_local_peers()) == len(self.local_peers), patience, interruptible=False
            )
        end_process([member.pid for member in self.local_peers if unheard and member.rank in also])

    def shard_ranks(self) -> list[int]:
        """One rank for each shard of the data."""
        return sorted({member.shard: member.rank for member in reversed(self.members)}.values())

    def abort(self, incident: Incident, written: bool = False) -> NoReturn:
        """Stop every rank from this one alone, even those that are waiting in a collective."""
        self.tell(incident, written)
        self._await_sign_offs()
        self.break_collectives()
        raise NanWatchError(self.heartbeat.stop_incident or incident)

    def break_collectives(self) -> None:
        """Make the collectives that other ranks wait in fail, which they then report as the posted verdict."""
        if self.world_size > 1 and dist.is_initialized():
            group: Any = dist.group.WORLD
            with suppress(RuntimeError, AttributeError):
                group.abort()
            with suppress(RuntimeError):
                dist.destroy_process_group()

    def _await_sign_offs(self, seconds: float = BRIEF_WAIT) -> bool:
        def all_gone() -> bool:
            return self.heartbeat.signed_off() >= self.world_size - len(self.dead_local_peers())

        with suppress(RuntimeError):
            return self.channel.wait(all_gone, seconds, interruptible=False)
        return False

    def leave(self, after_report: bool, seconds: float = BRIEF_WAIT) -> None:
        """Every rank's last call. Rank 0 hosts the store, so it gives the others ``seconds`` to leave first.

        With ``after_report`` the others first wait for it to finish writing, since a launcher kills every rank soon
        after one has failed.
        """
        store, heartbeat = self.channel.store, self.heartbeat
        with suppress(RuntimeError):
            if after_report and not heartbeat.over:
                if self.rank == 0:
                    store.set("reported", "")
                self.channel.wait(
                    lambda: heartbeat.over or store.check(["reported"]), 6 * BRIEF_WAIT, interruptible=False
                )
        self.progress.enter("finished")
        heartbeat.stop()
        if self.rank == 0:
            self._await_sign_offs(seconds)
