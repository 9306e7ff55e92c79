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
from operator import attrgetter
from types import CodeType
from typing import Any, NamedTuple

import torch.distributed as dist

from lightning_nanwatch.capture import collective_tap
from lightning_nanwatch.capture.events import BackwardStarted, BatchStarted, RunStarted, on_event
from lightning_nanwatch.capture.loop import LoggedValues, Loop
from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.compat.collective_counts import collectives_made, has_exact_count
from lightning_nanwatch.compat.distributed import BROADCAST_BUFFERS, COLLECTIVES, timeout_of
from lightning_nanwatch.liveness.alignment import Entry
from lightning_nanwatch.liveness.call_sites import CallSites, PurposeReader
from lightning_nanwatch.liveness.calls import BUFFERS, GRADIENTS, Call
from lightning_nanwatch.records.progress import Place
from lightning_nanwatch.records.user_code import calling_line
from lightning_nanwatch.replay.replay_mode import is_rerunning
from lightning_nanwatch.utils.patches import Patches

_SLOTS = 512  # One more slot follows them, for the latest batch.
_SLOT_BYTES = 2048
_HEAD = struct.Struct(f"qqq{len(Place._fields)}q")  # A slot begins with the entry's number, turn, step and place.
_UNKNOWN = -1
_STORED: dict[Any, int] = {None: _UNKNOWN}
_PLACE = attrgetter(*Place._fields)
_MOST_INDICES = 64
_BACKWARD = Call("all_reduce", purpose=GRADIENTS, is_in_cpp=True)


class LastBatch(NamedTuple):
    step: int
    batch_idx: int | None
    indices: list[int]


class Noted(NamedTuple):
    turn: int
    step: int
    call: Call
    #: The calls of one stretch have no fetch, no change of phase and no backward pass between them.
    stretch: Hashable = None


class History:
    """It notes the collectives of the whole process until ``patches`` is closed. ``follow`` adds what a loop knows."""

    def __init__(self, group: RankGroup, patches: Patches, purpose_reader: PurposeReader | None) -> None:
        self._group = group
        self._purpose_reader = purpose_reader
        self._sites = CallSites(purpose_reader)
        self._loop: Loop | None = None

        self._file = patches.enter_context(tempfile.TemporaryFile())  # noqa: SIM115  # Peers open it through /proc.
        self._file.write(bytes((_SLOTS + 1) * _SLOT_BYTES))  # A full disk raises here. A write to the map would crash.
        self._file.flush()
        self._ring = patches.enter_context(mmap.mmap(self._file.fileno(), 0))
        self._is_offered = False
        self._peers: dict[int, mmap.mmap | None] = {}
        patches.callback(self._peers.clear)

        self.count = 0
        self.timeout: float | None = None  # This is that of the process group which this rank has used last.
        self._next_turns: dict[str, int] = {}  # The keys are names, so that no process group is kept alive.
        self._timeouts: dict[str, float | None] = {}
        self._encoded: dict[Hashable, bytes] = {}
        self._uses_store = False
        self._noting = group.errors.tolerated("note a collective")
        self._unusual: deque[Noted] = deque(maxlen=256)
        patches.wrap(dist, BROADCAST_BUFFERS, self._broadcast_buffers)
        patches.enter_context(collective_tap.before_each(self._before_collective))
        group.heartbeat.tasks.append(self.share)
        self.share()

    def follow(self, loop: Loop, patches: Patches, entries: Container[CodeType]) -> None:
        """``entries`` are the functions through which the pack calls the loop. No frame above them is a call's."""
        group = self._group
        self._loop = loop
        patches.callback(setattr, self, "_loop", None)
        # gloo may abort a rank on another host too, whose last call must then be in the store.
        self._uses_store = group.device.type == "cpu" and len(group.local_peers) + 1 < group.world_size
        patches.callback(setattr, self, "_uses_store", False)
        patches.callback(setattr, self, "_sites", self._sites)
        self._sites = CallSites(self._purpose_reader, loop.model, entries)
        if (logged := loop.find(LoggedValues)) is not None:
            logged.listen(self._logged, in_training=False)
            logged.listen(self._logged, in_training=True)

    def share(self) -> None:
        """Offer this rank's ring, and open those of the peers on this host while they are alive."""
        group = self._group
        if group.is_cut_off or group.heartbeat.over:
            return
        with suppress(RuntimeError):  # The store may have gone with rank 0.
            if not self._is_offered:
                group.heartbeat.channel.put(f"history/{group.rank}", self._file.fileno())
                self._is_offered = True
            for peer in [each for each in group.local_peers if each.rank not in self._peers]:
                if (descriptor := group.heartbeat.channel.peek(f"history/{peer.rank}")) is not None:
                    self._peers[peer.rank] = _map(f"/proc/{peer.pid}/fd/{descriptor}")

    @on_event
    def _start(self, event: RunStarted) -> None:
        self.share()

    @on_event
    def _batch_start(self, event: BatchStarted) -> None:
        progress = self._group.progress
        drawn = event.step.micro_batches[-1].drawn
        progress.indices = next(iter(drawn.values()))[:_MOST_INDICES] if len(drawn) == 1 else []
        encoded = pickle.dumps((progress.step, progress.batch_idx, progress.indices))
        if len(encoded) < _SLOT_BYTES:
            self._ring[-_SLOT_BYTES : len(encoded) - _SLOT_BYTES] = encoded

    def _logged(self, name: str, value: object, batch_size: int | None) -> None:
        if name not in self._sites.logged_at and len(self._sites.logged_at) < 4096:
            self._sites.logged_at[name] = calling_line()

    def _before_collective(self, group: dist.ProcessGroup, method: str, args: tuple[Any, ...]) -> None:
        if not is_rerunning():  # A rerun makes no real collective.
            with self._noting:
                self._note(group, self._sites.call(COLLECTIVES[method][0], collective_tap.contribution(method, args)))

    def _broadcast_buffers(self, original: Callable[..., None], group: dist.ProcessGroup, *args: Any) -> None:
        if not self._ring.closed:  # Other code may have kept this wrapper.
            with self._noting:
                self._note(group, self._sites.call("broadcast", (), BUFFERS))
        original(group, *args)

    @on_event
    def _backward_start(self, event: BackwardStarted) -> None:
        self._group.progress.backward_passes += 1
        assert self._loop is not None
        group = self._loop.wrappers[0].process_group if self._loop.wrappers else dist.group.WORLD
        is_users = not self._loop.style.automatic  # A rank may then make a backward pass too many.
        self._note(group, self._sites.call("all_reduce", (), GRADIENTS) if is_users else _BACKWARD)

    def _note(self, group: Any, call: Call) -> None:
        name = group.group_name
        if name not in self._timeouts:
            self._timeouts[name] = timeout_of(group)
        self.timeout = self._timeouts[name]
        turn = max(collectives_made(group), self._next_turns.get(name, 0))
        self._next_turns[name] = turn + (not call.is_in_cpp)
        progress = self._group.progress
        step = progress.step
        is_routine = call.is_routine
        key = (name, call.op, call.subject) if is_routine else (name, call)  # A whole call is slow to hash.
        if (encoded := self._encoded.get(key)) is None:
            if len(self._encoded) > 4096:
                self._encoded.clear()
            encoded = self._encoded[key] = self._encode(group, call)
        self.count += 1
        start = self.count % _SLOTS * _SLOT_BYTES
        place = _PLACE(progress)
        slot = _HEAD.pack(self.count, turn, step, *map(_STORED.get, place, place)) + encoded
        self._ring[start : start + len(slot)] = slot
        if self._uses_store:
            self._group.channel.put_latest(f"last call/{self._group.rank}", slot)
        if not (is_routine or call.is_in_cpp) and group is dist.group.WORLD:
            self._unusual.append(Noted(turn, step, call, (progress.moves, progress.backward_passes)))

    def take_unusual(self) -> list[Noted]:
        """The latest collectives among all ranks, without the routine ones."""
        calls = list(self._unusual) if has_exact_count(dist.group.WORLD) else []
        self._unusual.clear()
        return calls

    def _encode(self, group: Any, call: Call) -> bytes:
        ranks = () if group is dist.group.WORLD else tuple(dist.get_process_group_ranks(group))
        encoded = pickle.dumps(((group.group_name, ranks[:128]), replace(call, strings={}, variables=())))
        fits = len(encoded) < _SLOT_BYTES - _HEAD.size
        return encoded if fits else pickle.dumps(((group.group_name, ranks[:128]), Call(call.op, call.size)))

    def of(self, rank: int) -> list[Entry] | None:
        """A rank's calls, oldest first, if they can be read without its help. Any thread may ask."""
        if (ring := self._ring_of(rank)) is not None:
            return _decode([ring[start : start + _SLOT_BYTES] for start in range(0, _SLOTS * _SLOT_BYTES, _SLOT_BYTES)])
        with suppress(RuntimeError):  # The store may have gone with rank 0.
            slot = self._group.heartbeat.channel.peek(f"last call/{rank}")
            return None if slot is None else _decode([slot])
        return None

    def last_batch(self, rank: int) -> LastBatch | None:
        """The training batch that a rank on this host began last. Its heartbeat may be some steps older."""
        if (ring := self._ring_of(rank)) is not None:
            with suppress(Exception):  # The rank may have begun none, or may have died while it wrote this slot.
                return LastBatch(*pickle.loads(ring[-_SLOT_BYTES:]))
        return None

    def _ring_of(self, rank: int) -> mmap.mmap | None:
        return self._ring if rank == self._group.rank else self._peers.get(rank)


def _map(path: str) -> mmap.mmap | None:
    with suppress(OSError, ValueError), open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return None


def _decode(slots: list[bytes]) -> list[Entry]:
    entries = []
    calls: dict[Call, Call] = {}  # Equal calls become one object, which keeps a pickle of them small.
    for (number, turn, step, *figures), slot in sorted((_HEAD.unpack_from(slot), slot) for slot in slots):
        with suppress(Exception):  # The rank may be writing this slot just now.
            if number:
                group, call = pickle.loads(slot[_HEAD.size :])
                place = Place._make(None if each == _UNKNOWN else each for each in figures)
                entries.append(Entry(group, turn, step, calls.setdefault(call, call), place))
    return entries
