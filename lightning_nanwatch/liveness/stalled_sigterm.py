"""Reports the hang of a job that is cancelled while it is stuck, before the signal ends it."""

import signal
import sys
import time
from contextlib import suppress

from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.liveness.hang_reports import HangReports
from lightning_nanwatch.liveness.sigterm_trap import SigtermTrap
from lightning_nanwatch.liveness.status import StatusCollector
from lightning_nanwatch.liveness.waits import Waits
from lightning_nanwatch.utils.patches import Patches

_STALLED = 5.0  # A rank that has not moved for this many seconds may be stuck.
_LONGEST_DELAY = 3.0  # The signal is held back for this many seconds at most, and a few heartbeats.


class StalledSigterm:
    """The first rank that gets the signal reports. The others hold theirs back until then, and give their stacks."""

    def __init__(
        self, group: RankGroup, collector: StatusCollector, reports: HangReports, waits: Waits, patches: Patches
    ) -> None:
        self._group = group
        self._collector = collector
        self._reports = reports
        self._waits = waits
        self._trap = SigtermTrap()
        self._deadline: float | None = None
        self.has_come = False
        patches.callback(self._trap.release)

    def update(self) -> None:
        """Call this at each heartbeat."""
        is_stalled = self._waits.is_stalled and self._group.progress.idle > _STALLED - 1
        if self._trap.has_caught:
            self._hold_back()
        elif is_stalled and not self.has_come and sys.platform != "win32":
            self._trap.set()
        else:
            self._trap.release()

    def _hold_back(self) -> None:
        heartbeat = self._group.heartbeat
        is_reported = True
        with suppress(RuntimeError):  # The store may have gone with rank 0.
            if self._deadline is None:
                self._deadline = time.monotonic() + _LONGEST_DELAY + 6 * heartbeat.interval
                self.has_come = True
                if not heartbeat.over and self._group.claim("SIGTERM"):
                    with self._group.errors.tolerated("report a hang at SIGTERM"):
                        self._report()
                    heartbeat.channel.store.set("SIGTERM is reported", "")
            is_reported = heartbeat.over or heartbeat.channel.store.check(["SIGTERM is reported"])
        if is_reported or self._deadline is None or time.monotonic() > self._deadline:
            try:
                if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
                    heartbeat.before_exit()
            finally:
                self._trap.release()

    def _report(self) -> None:
        progress = self._group.progress
        moves = progress.moves
        seconds = progress.idle
        if self._reports.open_warning is not None or seconds < max(_STALLED, self._waits.usual_pause):
            return
        ranks = self._collector.collect()
        is_moving = any(each.state == "alive" and each.progress.idle < _STALLED for each in ranks.values())
        if progress.moves == moves and not is_moving:
            seconds = min(each.progress.idle for each in ranks.values() if each.state in ("alive", "finished"))
            self._reports.stall(ranks, f"SIGTERM came after {seconds:.0f} s without progress", False, "pause")
