"""Keeps ``run_status.json`` up to date. Each rank puts its row into the store, and one rank writes them all."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.comm.waiting import is_loading
from lightning_nanwatch.records import run_record
from lightning_nanwatch.records.incident import utc_now
from lightning_nanwatch.records.memory import Memory
from lightning_nanwatch.records.run_record import RankRow
from lightning_nanwatch.records.user_code import short, user_line
from lightning_nanwatch.reporting.responder import Responder
from lightning_nanwatch.utils import host_memory
from lightning_nanwatch.utils.processes import pid_namespace

_PERIOD = 2.0  # In seconds. It grows with the heartbeat's interval, to about 4 at 1,024 ranks.
_DISK_WAIT = 5.0


class RecordKeeper:
    """The heartbeat gathers the rows. Another thread calls ``write``, so that a stalled disk cannot stop the heartbeat.

    Args:
        is_stalled: After its run a rank writes only while this is true, since the folder is the user's again.
    """

    def __init__(self, group: RankGroup, responder: Responder, is_stalled: Callable[[], bool]) -> None:
        self._group = group
        self._responder = responder
        self._is_stalled = is_stalled
        self._period = _PERIOD + group.heartbeat.interval - 0.25
        self._next_time = time.monotonic() + self._period
        self._rows: list[str | None] = [None] * group.world_size
        self._rank_0_misses = 0  # Rank 1 has found the same row of rank 0 this many times.
        self._was_stalled = False
        self._own_state: str | None = None
        self._device_memory: tuple[int | None, int | None] = (None, None)
        self._lock = threading.Lock()
        self.wants_device_memory = group.device.type == "cuda"
        self.outcome: tuple[str, str] | None = None  # This is the state and the reason, if the run has ended badly.
        self.gone: list[int] = []  # These ranks had died by then.
        self.is_due = False
        self.path: Path | None = None  # This rank has written this file.
        group.heartbeat.tasks.append(self._on_heartbeat)
        group.heartbeat.before_sign_off = self.publish

    def read_device_memory(self) -> None:
        """Call this on the training thread. The allocator's lock may be held there for as long as a hang lasts."""
        self.wants_device_memory = False
        device = self._group.device
        if device.type == "cuda" and torch.cuda.is_initialized() and not self._group.errors.device_is_lost:
            self._device_memory = (
                torch.cuda.memory_reserved(device),
                torch.cuda.get_device_properties(device).total_memory,
            )

    def _on_heartbeat(self) -> None:
        if time.monotonic() < self._next_time:
            return
        self._next_time = time.monotonic() + self._period
        self.wants_device_memory = self._group.device.type == "cuda"
        self.publish()
        self._rank_0_misses = self._rank_0_misses + 1 if self._group.rank == 1 and self._has_rank_0_stopped() else 0
        is_stalled = self._is_stalled()
        is_wanted = self._group.progress.state == "running" or is_stalled or self._was_stalled
        self._was_stalled = is_stalled
        if is_wanted and self._is_writer():
            self.gather()
            self.is_due = True

    def _has_rank_0_stopped(self) -> bool:
        with suppress(RuntimeError):
            if not self._group.heartbeat.over:
                before = self._rows[0]
                self._rows[0] = self._group.heartbeat.channel.peek("row/0")
                return self._rows[0] == before
        return False

    def _is_writer(self) -> bool:
        """Rank 1 stands in for a rank 0 that is missing, dead or silent."""
        group = self._group
        is_rank_0_gone = group.is_cut_off or (group.heartbeat.lost is not None and not group.heartbeat.peer_has_left)
        return group.rank == 0 or (
            group.rank == 1 and (is_rank_0_gone or self._rank_0_misses > 1 or group.heartbeat.is_stuck)
        )

    def publish(self, state: str | None = None) -> None:
        """``state`` is for a rank that is about to end in it."""
        heartbeat = self._group.heartbeat
        self._own_state = state or self._own_state
        self._rows[self._group.rank] = row = self._own_row().to_json()
        if not (heartbeat.has_signed_off or heartbeat.is_stuck):
            with suppress(RuntimeError):  # The store may have gone with rank 0.
                heartbeat.channel.put_latest(f"row/{self._group.rank}", row)

    def _own_row(self) -> RankRow:
        group = self._group
        progress = group.progress
        stack = group.heartbeat.training_stack()
        line = user_line((file, number) for file, number, _ in stack)
        progress.source = short(*line) if line else None
        with group.errors.tolerated("read this rank's memory"):
            progress.memory = Memory(
                psutil.Process().memory_info().rss, *host_memory.used_and_limit(), *self._device_memory
            )
        return RankRow(
            group.rank,
            group.own.host,
            group.own.pid,
            pid_namespace(),
            group.own.device,
            utc_now(),
            self._own_state or progress.state,
            progress.step,
            "loading" if is_loading(stack) else progress.phase,
            round(progress.idle, 1),
            progress.source,
            progress.memory,
        )

    def gather(self) -> None:
        group = self._group
        is_there = not group.heartbeat.over or (group.rank == 0 and not group.heartbeat.is_store_gone)
        if is_there and not group.heartbeat.is_stuck:
            with suppress(RuntimeError):
                published = group.heartbeat.channel.peek_ranks("row")
                own = self._rows[group.rank]
                self._rows = [new or old for new, old in zip(published, self._rows, strict=True)]
                self._rows[group.rank] = own

    def write_now(self, is_own_news: bool = False) -> None:
        """Bring the record up to date. With ``is_own_news`` any rank writes, since rank 0 has not heard of it."""
        self.publish()
        if is_own_news or self._is_writer() or self.path is not None:  # A rank that has stood in must write its end.
            self.gather()
            self.write()

    def retire(self) -> None:
        """The job goes on in another folder, where a record that says "running" would be taken for a lost run."""
        path = self.path
        if path is not None and (self._group.progress.finished or self._responder.log.exists()):
            self.write(state="finished")
        elif path is not None:
            with suppress(OSError):
                path.unlink()
        self.path = None

    def write(self, state: str | None = None) -> None:
        self.is_due = False
        folders = self._responder.folders
        state, reason = self.outcome or (state or self._group.progress.state, None)
        path = folders.incidents / run_record.FILE_NAME
        if not self._lock.acquire(timeout=_DISK_WAIT):
            return
        try:
            with self._group.errors.tolerated(f"write to {path}"):
                if folders.is_asked_for and self.path is None:
                    folders.incidents.mkdir(parents=True, exist_ok=True)
                if folders.incidents.is_dir():
                    with suppress(FileNotFoundError):  # The program may have removed the folder just now.
                        run_record.write(path, state, reason, self._all_rows(path), folders.way_to_curves())
                        self.path = path
        finally:
            self._lock.release()

    def _all_rows(self, path: Path) -> list[str]:
        """A rank that has published no row here gets the one that it has in the file, or else a bare one."""
        rows = list(self._rows)
        members = self._group.members
        heartbeat = self._group.heartbeat
        if self._group.rank and (heartbeat.over or heartbeat.is_stuck):  # Rank 0 had later rows than this rank.
            rows = [row if rank == self._group.rank else None for rank, row in enumerate(rows)]
        earlier = {}
        if None in rows:
            with suppress(OSError, ValueError):
                earlier = {(each.rank, each.pid): each for each in run_record.read(path).ranks}

        def stand_in(rank: int) -> RankRow:
            member = members[rank]
            if not member.pid:
                return RankRow(rank)
            bare = RankRow(rank, member.host, member.pid, device=member.device, time=utc_now(), phase="setup")
            return earlier.get((rank, member.pid), bare)

        complete = [row or stand_in(rank).to_json() for rank, row in enumerate(rows)]
        for rank in self.gone:
            row = json.loads(complete[rank])
            complete[rank] = json.dumps(row | {"state": "gone"} if row["state"] == "running" else row)
        return complete
