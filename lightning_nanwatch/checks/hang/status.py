"""Collecting every rank's stack when the run has stopped moving. All of it runs on the heartbeat thread."""

import faulthandler
import re
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import replace
from itertools import islice, takewhile
from pathlib import Path
from traceback import walk_stack, walk_tb

from lightning_nanwatch.checks.hang.judge import RankStatus
from lightning_nanwatch.engine.check import Context
from lightning_nanwatch.engine.session import Session
from lightning_nanwatch.records.progress import Progress

_HEARTBEAT_BUSY = 15.0  # seconds for which a live heartbeat may be too busy with a report to arm the timer again
_ENTRY = Session.run_loop.__name__  # The frames above this one are the same for every hang.
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


class StatusCollector:
    """Create it on the training thread.

    A hang that holds the GIL silences this rank's heartbeat too. For that, ``faulthandler`` is kept armed to dump the
    stack where a rank on the same host can read it; with no such rank, to print it and, if ``ends``, to exit.
    """

    def __init__(self, context: Context, timeout: float, ends: bool) -> None:
        self._loop, self._timeout = context.loop, timeout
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
            delay = (
                0.8 * self._timeout if self._dump else 1.1 * self._timeout + _HEARTBEAT_BUSY
            ) + self._group.heartbeat.interval
            with suppress(RuntimeError, ValueError, OSError):
                faulthandler.dump_traceback_later(delay, file=self._dump or 2, exit=self._exits)
            self._armed.release()

    def close(self) -> None:
        self._armed.acquire()  # for good
        faulthandler.cancel_dump_traceback_later()

    def own(self, error: BaseException | None = None) -> RankStatus:
        """Where the training thread is, or where it was when ``error`` was raised."""
        top = sys._current_frames().get(self._thread)
        frames = reversed(list(walk_tb(error.__traceback__))) if error else walk_stack(top) if top else ()
        inside = takewhile(lambda each: each[0].f_code.co_name != _ENTRY, frames)
        stack = tuple((frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in islice(inside, 100))
        return RankStatus(replace(self._group.progress), stack=stack, collectives=self._group.collectives_made())

    def publish(self, error: BaseException | None = None) -> None:
        self._group.heartbeat.channel.put(f"status/{self._group.rank}", self.own(error))

    def stuck_on_sigterm(self) -> bool:
        """Lightning's handler makes a broadcast of its own, which the other ranks need not be about to join."""
        stack = self.own().stack
        in_collective = any(Path(file).match("torch/distributed/*") for file, _, _ in stack[:1])
        return in_collective and self._loop.got_sigterm(name for _, _, name in stack)

    def someone_died(self) -> bool:
        """Whether a rank on this host has gone without finishing its run."""
        with suppress(RuntimeError):
            last = (self._group.heartbeat.channel.peek(f"progress/{rank}") for rank in self._group.dead_local_peers())
            return any(not (each and each.finished) for each in last)
        return False

    def heartbeats(self) -> list[Progress]:
        return [each or Progress() for each in self._group.heartbeat.channel.peek_ranks("progress")]

    def collect(self) -> dict[int, RankStatus]:
        """Every rank as it is now. It takes a few heartbeats, to tell which ranks have none."""
        group = self._group
        try:
            before = self.heartbeats()
            time.sleep(0 if group.world_size == 1 or group.dead_local_peers() else 4 * group.heartbeat.interval)
            after, stacks = self.heartbeats(), group.heartbeat.channel.peek_ranks("status")
        except RuntimeError:  # the store has gone with its host
            gone = RankStatus(group.progress, "dead")
            if group.heartbeat.host is not None and group.heartbeat.host.finished:
                return {0: RankStatus(group.heartbeat.host, "finished"), group.rank: self.own()}
            return {**dict.fromkeys(group.dead_local_peers() or [0], gone), group.rank: self.own()}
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
                return tuple(
                    (file, int(line), name) for file, line, name in takewhile(lambda f: f[2] != _ENTRY, frames)
                )
        return ()
