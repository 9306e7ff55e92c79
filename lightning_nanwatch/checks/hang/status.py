"""Collects every rank's stack when the run has stopped moving. Most of it runs on the heartbeat thread."""

import faulthandler
import re
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import dropwhile, islice, takewhile
from pathlib import Path
from traceback import walk_stack, walk_tb
from typing import Any

from lightning_nanwatch.checks.hang.history import History
from lightning_nanwatch.checks.hang.judge import RankStatus
from lightning_nanwatch.engine.check import Context
from lightning_nanwatch.engine.session import Session
from lightning_nanwatch.records.progress import Progress

_HEARTBEAT_BUSY = 15.0  # A report may keep a live heartbeat from arming the timer for this many seconds.
_ENTRY = Session.run_loop.__name__  # The frames above this one are the same for every hang.
_WRAPPERS = ("history.py", "patches.py", "collective_tap.py", "eval_frame.py")  # These only pass a collective on.
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


class StatusCollector:
    """Reads each rank's progress and stack. It must be created on the training thread.

    A hang that holds the GIL silences this rank's heartbeat too. So ``faulthandler`` is kept armed to dump the stack
    into a file that another rank on this host can read. If there is no such rank, it prints the stack, and exits if
    ``ends`` is set.
    """

    def __init__(self, context: Context, timeout: float, ends: bool, history: History | None) -> None:
        self._history, self._timeout = history, timeout
        self._group = group = context.group
        self._thread = threading.get_ident()
        self._exits = ends and not group.local_peers
        self._dump = context.patches.enter_context(tempfile.TemporaryFile()) if group.local_peers else None  # noqa: SIM115
        self._next_arming = 0.0
        self._armed = threading.Lock()
        if self._dump is not None:
            group.channel.put(f"dump/{group.rank}", (self._dump.fileno(), self._thread))
        self.keep_armed()

    def keep_armed(self) -> None:
        if time.monotonic() >= self._next_arming and self._armed.acquire(blocking=False):
            self._next_arming = time.monotonic() + self._timeout / 10
            delay = 0.8 * self._timeout if self._dump else 1.1 * self._timeout + _HEARTBEAT_BUSY
            delay += self._group.heartbeat.interval
            with suppress(RuntimeError, ValueError, OSError):
                faulthandler.dump_traceback_later(delay, file=self._dump or 2, exit=self._exits)
            self._armed.release()

    def close(self) -> None:
        self._armed.acquire()  # It is never released, so that the timer cannot be armed again.
        faulthandler.cancel_dump_traceback_later()

    def own(self, error: BaseException | None = None) -> RankStatus:
        """Return where the training thread is, or where it was when ``error`` was raised."""
        top = sys._current_frames().get(self._thread)
        frames = reversed(list(walk_tb(error.__traceback__))) if error else walk_stack(top) if top else ()
        inside: Iterable[Any] = takewhile(lambda each: each[0].f_code.co_name != _ENTRY, frames)
        inside = dropwhile(lambda each: Path(each[0].f_code.co_filename).name in _WRAPPERS, inside)
        stack = tuple((frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in islice(inside, 100))
        return RankStatus(replace(self._group.progress), stack=stack, collectives=self._group.collectives_made())

    def with_history(self, rank: int, status: RankStatus) -> RankStatus:
        """Add the rank's collectives, unless it has sent them itself."""
        if self._history is None or status.history is not None:
            return status
        return replace(status, history=self._history.of(rank))

    def publish(self, error: BaseException | None = None) -> None:
        rank = self._group.rank
        self._group.heartbeat.channel.put(f"status/{rank}", self.with_history(rank, self.own(error)))

    def someone_died(self) -> bool:
        """Return whether a rank on this host has gone without finishing its run."""
        with suppress(RuntimeError):
            last = (self._group.heartbeat.channel.peek(f"progress/{rank}") for rank in self._group.dead_local_peers())
            return any(not (each and each.finished) for each in last)
        return False

    def heartbeats(self) -> list[Progress]:
        return [each or Progress() for each in self._group.heartbeat.channel.peek_ranks("progress")]

    def collect(self) -> dict[int, RankStatus]:
        """Return every rank's status. This takes a few heartbeat intervals, to tell which ranks are silent."""
        return {rank: self.with_history(rank, each) for rank, each in self._collect().items()}

    def _collect(self) -> dict[int, RankStatus]:
        group = self._group
        try:
            before = self.heartbeats()
            time.sleep(0 if group.world_size == 1 or group.dead_local_peers() else 4 * group.heartbeat.interval)
            after, stacks = self.heartbeats(), group.heartbeat.channel.peek_ranks("status")
        except RuntimeError:  # The store has gone with its host.
            gone = RankStatus(group.progress, "dead")
            if group.heartbeat.host is not None and group.heartbeat.host.finished:
                return {0: RankStatus(group.heartbeat.host, "finished"), group.rank: self.own()}
            others = {peer.rank: RankStatus(group.progress) for peer in group.local_peers}
            return others | dict.fromkeys(group.dead_local_peers() or [0], gone) | {group.rank: self.own()}
        dead, found = group.dead_local_peers(), {}
        for rank, (old, new, stack) in enumerate(zip(before, after, stacks, strict=True)):
            if new.finished:
                found[rank] = RankStatus(new, "finished")
            elif rank in dead:
                found[rank] = RankStatus(new, "dead")
            elif rank == group.rank:
                found[rank] = self.own()
            elif old.beat == new.beat and not dead:
                found[rank] = RankStatus(new, "silent", self._dumped_stack(rank))
            elif stack and stack.progress.moves >= new.moves:
                found[rank] = replace(stack, progress=new) if stack.progress.moves == new.moves else stack
            else:
                found[rank] = RankStatus(new)
        return found

    def _dumped_stack(self, rank: int) -> tuple[tuple[str, int, str], ...]:
        member = self._group.members[rank]
        with suppress(OSError, TypeError, RuntimeError):
            if member in self._group.local_peers:
                descriptor, thread = self._group.heartbeat.channel.peek(f"dump/{rank}")
                dump = Path(f"/proc/{member.pid}/fd/{descriptor}").read_text(errors="replace")
                frames = _FRAME.findall(dump.rpartition(f"{thread:016x}")[2].partition("\n\n")[0])
                inside = takewhile(lambda frame: frame[2] != _ENTRY, frames)
                return tuple((file, int(line), name) for file, line, name in inside)
        return ()
