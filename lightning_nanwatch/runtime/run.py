"""One rank's view of one ``fit``, ``validate``, ``test`` or ``predict``, and how it reaches the other ranks."""

import os
import socket
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import torch.distributed as dist

from lightning_nanwatch.records.incident import Incident, NanWatchError
from lightning_nanwatch.records.own_failure import OwnFailures, RankLostError
from lightning_nanwatch.records.ranks import Progress
from lightning_nanwatch.runtime.channel import Channel, default_store
from lightning_nanwatch.runtime.patches import Patches
from lightning_nanwatch.runtime.processes import end_process, exit_gently, is_running
from lightning_nanwatch.runtime.pulse import BRIEF_WAIT, Pulse
from lightning_nanwatch.runtime.roll_call import RollCall
from lightning_nanwatch.runtime.sharding import data_shard
from lightning_nanwatch.runtime.support import support_for
from lightning_nanwatch.runtime.tensors import is_sharded

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Member:
    rank: int
    host: str
    device: str
    pid: int
    shard: int


class Run:
    """Creating one is collective. ``patches`` undoes everything when the run ends."""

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
        self.failures = OwnFailures()
        self.progress = Progress(step=trainer.global_step, epoch=trainer.current_epoch)
        self.members: list[Member] = []

        if connected:
            exit_gently()
        prefix = f"nanwatch/{trainer.strategy.broadcast(uuid.uuid4().hex)}"
        stores = [default_store(prefix) for _ in range(2)] if connected else [dist.HashStore()] * 2
        self.channel = Channel(stores[0], self.rank, self.world_size, self._keep_waiting)
        self.roll_call = RollCall(trainer, self.channel, self.progress)
        self.pulse = Pulse(
            Channel(stores[1], self.rank, self.world_size, lambda: None),
            self.rank,
            self.progress,
            interval=0.25 + self.world_size / 500,
            give_up=lambda: end_process(trainer),
        )
        self.pulse.start()
        patches.callback(self.pulse.stop)
        own = Member(self.rank, socket.gethostname(), str(self.device), os.getpid(), data_shard(trainer))
        self.members = self.channel.agree("members", own, list)
        # Containers can share a host name and not their process ids, so only those seen alive now are checked later.
        self.neighbours = [m for m in self.members if m.host == own.host and m != own and is_running(m.pid)]

    def agree(self, label: str, look: Callable[[], T], decide: Callable[[dict[int, T]], R]) -> R | None:
        """All ranks call this. Each looks at its own state, rank 0 decides from what they saw, all get the decision.

        A rank whose look fails is left out, and a decision that fails is None, so no rank is left waiting.
        """
        seen = []
        with self.failures.tolerated(f"examine {label}"):
            seen.append(look())

        def decide_safely(everyone: list[list[T]]) -> R | None:
            with self.failures.tolerated(f"judge {label}"):
                return decide({rank: each[0] for rank, each in enumerate(everyone) if each})
            return None

        self.check()
        if self.world_size == 1:
            return decide_safely([seen])
        try:
            return self.channel.agree(label, seen, decide_safely)
        except dist.DistError as error:
            raise RankLostError(f"Rank {self.rank} lost contact with rank 0: {error}") from error

    def gather(self, label: str, look: Callable[[], T]) -> dict[int, T]:
        return self.agree(label, look, dict) or {}

    def share(self, label: str, source: int, make: Callable[[], T], readers: list[int]) -> T | None:
        """All ranks call this. ``readers`` get what ``source`` makes, which may be large, or None if it could not."""
        key = f"shared/{label}"
        self.agree(label, lambda: self.channel.put(key, make()) if self.rank == source else None, len)
        received: list[Any] = []
        self.agree(label, lambda: received.append(self.channel.peek(key) if self.rank in readers else None), len)
        if self.rank == source:
            self.channel.delete(key)
        return received[0] if received else None

    def check(self) -> None:
        """Raise if another rank has stopped the run."""
        if self.pulse.verdict is not None:
            raise NanWatchError(self.pulse.verdict)

    def compare_notes(self, label: str, note: T) -> dict[int, T]:
        """The notes of the ranks that have come here, when this one cannot know whether the others will."""
        self.channel.put(f"{label}/{self.rank}", note)
        self.channel.wait(lambda: None not in self.channel.peek_ranks(label), 2.0)
        return {rank: each for rank, each in enumerate(self.channel.peek_ranks(label)) if each is not None}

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

    def dead_neighbours(self) -> list[int]:
        return [member.rank for member in self.neighbours if not is_running(member.pid)]

    def _keep_waiting(self) -> None:
        self.check()
        if self.pulse.lost:
            raise RankLostError(f"Rank {self.rank} cannot go on: {self.pulse.lost}.")
        if self.members:
            self.roll_call.take(self.dead_neighbours)

    def tell(self, news: Incident | str, written: bool = False) -> None:
        """From this rank alone, have rank 0 write an incident, or tell every rank why this one is leaving."""
        pulse = self.pulse
        with suppress(RuntimeError):  # the store may have gone with rank 0
            if not pulse.over:
                number = pulse.post(news, written)
                pulse.listen()
                self.channel.wait(lambda: pulse.over or pulse.written(number), BRIEF_WAIT, interruptible=False)

    def is_first_to(self, deed: str) -> bool:
        """True on one rank only, of those that ask. Without the store, that is the lowest that is not known dead."""
        with suppress(RuntimeError):
            return self.pulse.channel.store.add(f"first/{deed}", 1) == 1
        return self.rank == min(set(range(self.world_size)) - set(self.dead_neighbours() or [0]), default=0)

    def end_processes(self, also: list[int]) -> NoReturn:
        """Exit from any thread. Of the ranks in ``also``, those on this host are killed if some rank did not hear."""
        patience = 3 * self.pulse.interval + 1
        unheard = not self._await_sign_offs(patience)
        if self.rank == 0:  # it may have launched the others, and they take their loader workers along
            self.channel.wait(
                lambda: len(self.dead_neighbours()) == len(self.neighbours), patience, interruptible=False
            )
        end_process(self.trainer, [member.pid for member in self.neighbours if unheard and member.rank in also])

    def speakers(self) -> list[int]:
        """One rank for each shard of the data."""
        return sorted({member.shard: member.rank for member in reversed(self.members)}.values())

    def abort(self, incident: Incident) -> NoReturn:
        """Stop every rank from this one alone, even those that are waiting in a collective."""
        self.tell(incident)
        self._await_sign_offs()
        self.break_collectives()
        raise NanWatchError(self.pulse.verdict or incident)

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
            return self.pulse.signed_off() >= self.world_size - len(self.dead_neighbours())

        with suppress(RuntimeError):
            return self.channel.wait(all_gone, seconds, interruptible=False)
        return False

    def leave(self, after_report: bool) -> None:
        """Every rank's last call. Rank 0 hosts the store, so it leaves last.

        With ``after_report`` the others first wait for it to finish writing, since a launcher kills every rank soon
        after one has failed.
        """
        store, pulse = self.channel.store, self.pulse
        with suppress(RuntimeError):
            if after_report and not pulse.over:
                if self.rank == 0:
                    store.set("reported", "")
                self.channel.wait(lambda: pulse.over or store.check(["reported"]), 6 * BRIEF_WAIT, interruptible=False)
        self.progress.enter("finished")
        pulse.stop()
        if self.rank == 0:
            self._await_sign_offs()
