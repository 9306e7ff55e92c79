"""Reports the hang of a job that is cancelled while it is stuck, before the signal ends it."""

import signal
import sys
import time

from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.liveness.hang_reports import HangReports
from lightning_nanwatch.liveness.sigterm_trap import SigtermTrap
from lightning_nanwatch.liveness.status import StatusCollector
from lightning_nanwatch.liveness.waits import Waits
from lightning_nanwatch.utils.patches import Patches

_REPORTED = "SIGTERM is reported"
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
        self._is_held = False
        patches.callback(self._pass_on)

    def hold(self) -> None:
        """Hold the signal back until the monitor closes. A launcher sends it as soon as another rank has died."""
        if sys.platform != "win32" and not self.has_come:
            self._is_held = True
            self._trap.set()

    def _pass_on(self) -> None:
        try:
            if self._trap.has_caught and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
                self._group.heartbeat.before_exit()
        finally:
            self._trap.release()

    def update(self) -> None:
        """Call this at each heartbeat."""
        if self._is_held:
            return
        is_stalled = self._waits.is_stalled and self._group.progress.idle > _STALLED - 1
        if self._trap.has_caught:
            self._hold_back()
        elif is_stalled and not self.has_come and sys.platform != "win32":
            self._trap.set()
        else:
            self._trap.release()

    def _hold_back(self) -> None:
        heartbeat = self._group.heartbeat
        try:
            if self._deadline is None:
                self._deadline = time.monotonic() + _LONGEST_DELAY + 6 * heartbeat.interval
                self.has_come = True
                if not heartbeat.over and self._group.claim("SIGTERM"):
                    with self._group.errors.tolerated("report a hang at SIGTERM"):
                        self._report()
                    heartbeat.channel.store.set(_REPORTED, "")
            if heartbeat.over or heartbeat.channel.store.check([_REPORTED]):
                heartbeat.listen()  # The report may have been posted since this heartbeat began.
                # The others need the store for one more heartbeat to hear of the report.
                rest = 2 * heartbeat.interval if self._reports.open_warning is not None else 0
                self._deadline = min(self._deadline, time.monotonic() + rest)
        except RuntimeError:  # The store has gone with rank 0.
            self._deadline = 0.0
        if time.monotonic() >= self._deadline:
            self._pass_on()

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
