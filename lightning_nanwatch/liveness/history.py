"""Keeps this rank's latest collectives where the other ranks can read them, even after this rank has been aborted.

torch's flight recorder knows neither keys nor modules, and dies with its process. So each call is noted here before it
is made, in a ring in shared memory. Its turn is the number that torch gives it in its process group.
"""

import mmap
import pickle
import struct
import tempfile
from collections import deque
from collections.abc import Callable, Container, Hashable
from contextlib import suppress
from dataclasses import replace
from types import CodeType
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lightning_nanwatch.capture import collective_tap
from lightning_nanwatch.capture.events import BackwardStarted, CollectiveComing, RunStarted, on_event
from lightning_nanwatch.capture.loop import LoggedValues, Loop
from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.compat.distributed import BROADCAST_BUFFERS, COLLECTIVES, collectives_made
from lightning_nanwatch.liveness.alignment import Entry
from lightning_nanwatch.liveness.call_sites import CallSites
from lightning_nanwatch.liveness.calls import BUFFERS, GRADIENTS, Call
from lightning_nanwatch.records.user_code import calling_line
from lightning_nanwatch.replay.replay_mode import is_rerunning
from lightning_nanwatch.utils.patches import Patches

_SLOTS = 512
_SLOT_BYTES = 2048
_HEAD = struct.Struct("qqq")  # A slot begins with the entry's number, its turn and its step.
_BACKWARD = Call("all_reduce", purpose=GRADIENTS, is_in_cpp=True)


class History:
    """``entries`` are the functions through which the pack calls the loop. No frame above them is a call's."""

    def __init__(self, loop: Loop, group: RankGroup, patches: Patches, entries: Container[CodeType]) -> None:
        self._group = group
        self._patches = patches
        self._is_automatic = loop.style.automatic
        self._sites = CallSites(loop, entries)

        file = patches.enter_context(tempfile.TemporaryFile())  # noqa: SIM115  # Peers open it through /proc.
        file.write(bytes(_SLOTS * _SLOT_BYTES))  # A full disk raises here, where a write to the map would crash.
        file.flush()
        self._ring = patches.enter_context(mmap.mmap(file.fileno(), 0))
        group.channel.put(f"history/{group.rank}", file.fileno())

        self._peers: dict[int, mmap.mmap] = {}
        self._count = 0
        self._next_turns: dict[Any, int] = {}
        self._encoded: dict[Hashable, bytes] = {}
        # gloo may abort a rank on another host too, whose last call must then be in the store.
        self._uses_store = group.device.type == "cpu" and len(group.local_peers) + 1 < group.world_size
        self._noting = group.errors.tolerated("note a collective")
        self._unusual: deque[tuple[int, int, Call]] = deque(maxlen=256)
        ddp = loop.wrapped_model
        self._gradient_group = ddp.process_group if isinstance(ddp, DistributedDataParallel) else dist.group.WORLD
        patches.wrap(dist, BROADCAST_BUFFERS, self._broadcast_buffers)
        if (logged := loop.find(LoggedValues)) is not None:
            logged.listen(self._logged, in_training=False)
            logged.listen(self._logged, in_training=True)

    @on_event
    def _start(self, event: RunStarted) -> None:
        for peer in self._group.local_peers:
            descriptor = self._group.channel.peek(f"history/{peer.rank}")
            with suppress(OSError, ValueError), open(f"/proc/{peer.pid}/fd/{descriptor}", "rb") as file:
                ring = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self._peers[peer.rank] = self._patches.enter_context(ring)

    def _logged(self, name: str, value: object, batch_size: int | None) -> None:
        if name not in self._sites.logged_at and len(self._sites.logged_at) < 4096:
            self._sites.logged_at[name] = calling_line()

    @on_event
    def _before_collective(self, event: CollectiveComing) -> None:
        group, method, args = event
        if not is_rerunning():  # A rerun makes no real collective.
            with self._noting:
                self._note(group, self._sites.call(COLLECTIVES[method][0], collective_tap.contribution(method, args)))

    def _broadcast_buffers(self, original: Callable[..., None], group: dist.ProcessGroup, *args: Any) -> None:
        with self._noting:
            self._note(group, self._sites.call("broadcast", (), BUFFERS))
        original(group, *args)

    @on_event
    def _backward_start(self, event: BackwardStarted) -> None:
        is_users = not self._is_automatic  # A rank may then make a backward pass too many.
        self._note(self._gradient_group, self._sites.call("all_reduce", (), GRADIENTS) if is_users else _BACKWARD)

    def _note(self, group: Any, call: Call) -> None:
        turn = max(collectives_made(group), self._next_turns.get(group, 0))
        self._next_turns[group] = turn + (not call.is_in_cpp)
        step = self._group.progress.step
        is_routine = call.is_routine
        key = (group, call.op, call.subject) if is_routine else (group, call)  # A whole call is slow to hash.
        if (encoded := self._encoded.get(key)) is None:
            if len(self._encoded) > 4096:
                self._encoded.clear()
            encoded = self._encoded[key] = self._encode(group, call)
        self._count += 1
        start = self._count % _SLOTS * _SLOT_BYTES
        slot = _HEAD.pack(self._count, turn, step) + encoded
        self._ring[start : start + len(slot)] = slot
        if self._uses_store:
            self._group.channel.put_latest(f"last call/{self._group.rank}", slot)
        if not (is_routine or call.is_in_cpp) and group is dist.group.WORLD:
            self._unusual.append((turn, step, call))

    def take_unusual(self) -> list[tuple[int, int, Call]]:
        """The turn, the step and the call of the latest collectives among all ranks, without the routine ones."""
        calls = list(self._unusual)
        self._unusual.clear()
        return calls

    def _encode(self, group: Any, call: Call) -> bytes:
        ranks = () if group is dist.group.WORLD else tuple(dist.get_process_group_ranks(group))
        encoded = pickle.dumps(((group.group_name, ranks[:128]), replace(call, strings={}, variables=())))
        fits = len(encoded) < _SLOT_BYTES - _HEAD.size
        return encoded if fits else pickle.dumps(((group.group_name, ranks[:128]), Call(call.op, call.size)))

    def of(self, rank: int) -> list[Entry] | None:
        """A rank's calls, oldest first, if they can be read without its help. Any thread may ask."""
        ring = self._ring if rank == self._group.rank else self._peers.get(rank)
        if ring is not None:
            return _decode([ring[start : start + _SLOT_BYTES] for start in range(0, len(ring), _SLOT_BYTES)])
        with suppress(RuntimeError):  # The store may have gone with rank 0.
            slot = self._group.heartbeat.channel.peek(f"last call/{rank}")
            return None if slot is None else _decode([slot])

        return None


def _decode(slots: list[bytes]) -> list[Entry]:
    entries = []
    calls: dict[Call, Call] = {}  # Equal calls become one object, which keeps a pickle of them small.
    for (number, turn, step), slot in sorted((_HEAD.unpack_from(slot), slot) for slot in slots):
        with suppress(Exception):  # The rank may be writing this slot just now.
            if number:
                group, call = pickle.loads(slot[_HEAD.size :])
                entries.append(Entry(group, turn, step, calls.setdefault(call, call)))
    return entries
