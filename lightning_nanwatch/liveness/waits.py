"""Finds out at each heartbeat whether any rank waits, and whether one has fallen silent.

A loop says when it moves. Outside a loop a rank may work alone for hours, so only a wait for a peer can be a hang
there. The heartbeat then counts each collective, and each start or end of a wait, as a move.

Each rank follows only the next one, so that the store's work grows with the ranks and not with their square.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.comm.waiting import waits_for_peers
from lightning_nanwatch.liveness.history import History
from lightning_nanwatch.records.progress import Progress

_WAITING = "a rank waits"
_UNREAD = object()
_IDLE = 0.5  # A rank looks at the others only after this many seconds without a move.
_LONGEST_PATIENCE = 60.0


class Waits:
    """``other_moves`` counts the moves of this process's other runs, such as a test on one device."""

    def __init__(self, group: RankGroup, history: History | None, other_moves: Callable[[], int]) -> None:
        self._group = group
        self._history = history
        self._other_moves = other_moves
        self._activity: object = None
        self._last_sign: object = _UNREAD
        self._somebody_waits_until = 0.0
        self._neighbour: Progress | None = None
        self._silent_rounds = 0
        self._last_seen = (0, "", 0.0)
        self._longest_idle: dict[str, float] = defaultdict(float)

    @property
    def is_stalled(self) -> bool:
        """Whether it would be a hang if this rank stayed where it is."""
        progress = self._group.progress
        return progress.should_move or progress.is_waiting or time.monotonic() < self._somebody_waits_until

    @property
    def silence(self) -> float:
        """The seconds for which the next rank has had no heartbeat. They do not pass while this one has none."""
        return self._silent_rounds * self._group.heartbeat.interval

    @property
    def usual_pause(self) -> float:
        """A pause that this run has come back from before, such as a slow all-reduce, is no sign of a hang."""
        return min(3 * self._longest_idle[self._group.progress.phase], _LONGEST_PATIENCE)

    def update(self) -> None:
        group = self._group
        progress = group.progress
        moves, phase, idle = self._last_seen
        if progress.moves != moves:
            self._longest_idle[phase] = max(self._longest_idle[phase], idle)
        self._last_seen = progress.moves, progress.phase, progress.idle
        if progress.should_move:
            progress.is_waiting = False
        else:
            self._count_moves()
        if progress.idle < _IDLE or group.heartbeat.over or group.world_size == 1:
            self._neighbour = None
            self._last_sign = _UNREAD
            self._silent_rounds = 0
        else:
            with suppress(RuntimeError):  # The store may have gone with rank 0.
                self._look_at_others()

    def _count_moves(self) -> None:
        group = self._group
        progress = group.progress
        may_wait = group.world_size > 1 and not progress.has_left
        is_in_a_wait = may_wait and waits_for_peers(group.heartbeat.training_stack(), False)
        noted = 0 if self._history is None else self._history.count
        activity = is_in_a_wait, group.collectives_made(), noted, self._other_moves()
        if activity != self._activity:
            self._activity = activity
            progress.moves += 1
            progress.idle = 0.0
        progress.is_waiting = is_in_a_wait or (may_wait and progress.idle > _IDLE and self._has_run_ahead())

    def _has_run_ahead(self) -> bool:
        """Under NCCL a collective returns at once, and the rank waits at whichever line next reads a tensor."""
        group = self._group
        peer = group.heartbeat.host if group.is_cut_off else self._neighbour
        is_current = peer is not None and (peer.has_left or self._silent_rounds < 3)
        is_queued = group.device.type != "cpu"
        return is_queued and is_current and peer is not None and peer.collectives < group.progress.collectives

    def _look_at_others(self) -> None:
        group = self._group
        progress = group.progress
        channel = group.heartbeat.channel
        if progress.should_move or progress.is_waiting:
            channel.put_latest(_WAITING, (group.rank, progress.beat))
            self._last_sign = _UNREAD
        elif (sign := channel.peek(_WAITING)) != self._last_sign:
            if self._last_sign is not _UNREAD:  # The first one that is read may be from long ago.
                self._somebody_waits_until = time.monotonic() + 2 + 6 * group.heartbeat.interval
            self._last_sign = sign
        before = self._neighbour
        self._neighbour = now = channel.peek(f"progress/{(group.rank + 1) % group.world_size}")
        is_silent = now is not None and before is not None and now.beat == before.beat and not now.has_left
        self._silent_rounds = self._silent_rounds + 1 if is_silent else 0
