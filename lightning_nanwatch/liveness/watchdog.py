"""Watches this rank's progress from the heartbeat thread, and looks at the others when it has stopped."""

import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from lightning_nanwatch.capture.loop import Framework, Loop
from lightning_nanwatch.comm import shutdown
from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.comm.waiting import is_communication_error, waits_for_peers
from lightning_nanwatch.liveness.hang_reports import HangReports
from lightning_nanwatch.liveness.history import History
from lightning_nanwatch.liveness.judge import LEFT_ALONE, difference_of
from lightning_nanwatch.liveness.sigterm import AfterSigterm
from lightning_nanwatch.liveness.silence import Silence
from lightning_nanwatch.liveness.stack_dumps import Sentry, offer_stack
from lightning_nanwatch.liveness.stalled_sigterm import StalledSigterm
from lightning_nanwatch.liveness.status import StatusCollector
from lightning_nanwatch.liveness.waits import Waits
from lightning_nanwatch.records.console import logger
from lightning_nanwatch.records.incident import NanWatchError
from lightning_nanwatch.records.options import Options
from lightning_nanwatch.records.progress import Progress
from lightning_nanwatch.reporting.responder import Responder
from lightning_nanwatch.utils.patches import Patches

_DEFAULT = 600.0  # This and the next four are in seconds.
_CLOSING = 30.0  # Once every rank has finished, the pack has this many seconds more to write its results.
_DIAGNOSIS = 300.0  # A run that is replaying a failed step gets this much longer.
_HEARTBEAT_BUSY = 15.0  # A report may keep a live heartbeat busy for this long.
_MENTION_ARRIVALS = 30.0

_REPORTERS = 3  # This many ranks take turns to report, because the first of them may be the ones that hang.


class Watchdog:
    """It lasts until ``patches`` is closed. ``follow`` adds the parts that are only for a loop."""

    def __init__(
        self,
        group: RankGroup,
        responder: Responder,
        options: Options,
        history: History | None,
        other_moves: Callable[[], int],
        patches: Patches,
    ) -> None:
        self._group = group
        self._history = history
        self.use_options(options)
        self._collector = StatusCollector(group, history)
        self._waits = Waits(group, history, other_moves)
        self.reports = HangReports(group, responder)
        self.silence = Silence(group, responder, self._collector, self.reports)
        self.sigterm = StalledSigterm(group, self._collector, self.reports, self._waits, patches)

        self._reported_at = -1  # This is the value of ``progress.moves`` at the last hang that was reported.
        self._next_look = 0.0
        self._has_mentioned_arrivals = False
        self._is_failing = False
        self._framework: Framework | None = None
        self._sentry: Sentry | None = None
        self._after_sigterm: AfterSigterm | None = None
        with group.errors.tolerated("watch for a rank that holds the GIL", "Other hangs are reported as usual."):
            if sys.platform == "linux" and group.world_size > 1:
                offer_stack(group, patches)
        group.heartbeat.tasks.append(self._on_heartbeat)

    def use_options(self, options: Options) -> None:
        self._hang_timeout = options.hang_timeout
        self._ends = options.hang_timeout is not None or "hang" in options.fatal

    @property
    def timeout(self) -> float:
        """A collective fails after the time-out of its own process group, which need not be the default one."""
        of_last_call = None if self._history is None else self._history.timeout
        return self._hang_timeout or min(_DEFAULT, (of_last_call or self._group.timeout) / 2)

    @property
    def is_stalled(self) -> bool:
        return self._waits.is_stalled

    def follow(self, loop: Loop, patches: Patches, entry: str) -> None:
        """``entry`` is the name of the function through which the pack calls the loop."""
        group = self._group
        self._collector.entry = entry
        self._framework = loop.find(Framework)
        with group.errors.tolerated("watch for a rank that holds the GIL", "Other hangs are reported as usual."):
            has_peer = sys.platform == "linux" and group.local_peers
            if self._ends and not has_peer and sys.platform != "win32":
                self._sentry = Sentry(group, 1.1 * self.timeout + _HEARTBEAT_BUSY, patches)
        with group.errors.tolerated("watch for SIGTERM", "Hangs are reported as usual."):
            if group.world_size > 1:
                self._after_sigterm = AfterSigterm(group, self._collector, self._got_sigterm, patches)
        patches.callback(self._leave_loop)

    def _leave_loop(self) -> None:
        self._framework = None
        self._sentry = None
        self._after_sigterm = None

    def _got_sigterm(self, functions: Iterable[str] = ()) -> bool:
        framework = self._framework
        return framework is not None and framework.got_sigterm(functions)

    def _on_heartbeat(self) -> None:
        group = self._group
        heartbeat = group.heartbeat
        if (sentry := self._sentry) is not None:
            sentry.beat()
        with group.errors.tolerated("watch for hangs"):
            group.progress.timeout = self.timeout
            self._waits.update()
            if group.progress.idle > 0.2 and not heartbeat.over and not self._is_failing:
                self._collector.answer()
        with group.errors.tolerated("watch for SIGTERM", "Hangs are reported as usual."):
            self.sigterm.update()
        with group.errors.tolerated("watch for hangs"):
            self._check_for_exits()
            if not (heartbeat.over or self._is_failing) and group.progress.phase != "diagnosis":
                self.reports.end_pause(got_sigterm=self.sigterm.has_come)
            if self._waits.is_stalled and not heartbeat.over:
                self.silence.check_neighbour(self._waits.silence)
                self._mention_arrivals()
            if group.progress.idle >= self.timeout / 2:
                self._check_time()

    def _check_time(self) -> None:
        group = self._group
        heartbeat = group.heartbeat
        stop = heartbeat.stop_incident
        if self._ends and stop is not None and stop.kind == "hang":
            shutdown.end_processes(group, also=stop.ranks)
        if stop is not None or heartbeat.peer_has_left:  # The reason for this wait is known.
            if self._ends and self._waits.is_stalled and self._overdue(group.progress):
                shutdown.end_processes(group, also=[])
            return
        turn = min(group.rank, _REPORTERS) * (2 + 8 * heartbeat.interval)
        is_overdue = self._waits.is_stalled and self._overdue(replace(group.progress, idle=group.progress.idle - turn))
        is_rank_0_missing = not group.members[0].pid and (group.is_cut_off or group.placement.local_rank == 0)
        may_report = group.rank < _REPORTERS or heartbeat.lost or is_rank_0_missing
        is_new = self._reported_at != group.progress.moves and (self._ends or self.reports.open_warning is None)
        if is_overdue and may_report and is_new and time.monotonic() > self._next_look:
            self._investigate()

    def _check_for_exits(self) -> None:
        """Handle a rank that is stuck after SIGTERM, or has died, without waiting for the time-out.

        A death may raise no error on the other ranks, because the dead rank's loader workers keep its connections open.
        """
        group = self._group
        after_sigterm = self._after_sigterm
        if after_sigterm is not None and after_sigterm.waits_in_vain(self._waits.usual_pause):
            if self.reports.open_warning is None and not group.heartbeat.over:
                ranks = self._collector.collect()
                self.reports.stall(ranks, "The ranks wait for each other after SIGTERM", False, "after SIGTERM")
            logger.error(f"NanWatch: rank {group.rank} got SIGTERM and waits for ranks that cannot come, so it exits.")
            self.sigterm.has_come = True
            shutdown.end_processes(group, also=[])
        is_idle = group.progress.idle > 0.5 and not group.heartbeat.over
        if is_idle and not (self._got_sigterm() or self.sigterm.has_come) and self._collector.someone_died():
            self.reports.failure(self._collector.collect())

    def _mention_arrivals(self) -> None:
        progress = self._group.progress
        is_due = progress.idle > min(_MENTION_ARRIVALS, self.timeout / 2 + progress.allowance)
        is_incomplete = progress.is_waiting and not all(each.pid for each in self._group.members)
        if is_due and is_incomplete and not self._has_mentioned_arrivals and self._group.placement.local_rank < 2:
            self._has_mentioned_arrivals = True
            self.reports.mention_arrivals(self._collector.collect(rounds=0))

    @staticmethod
    def _time_left(progress: Progress, timeout: float) -> float:
        return timeout + progress.allowance + _DIAGNOSIS * (progress.phase == "diagnosis") - progress.idle

    def _overdue(self, progress: Progress) -> bool:
        return self._time_left(progress, self.timeout) <= 0

    def _investigate(self) -> None:
        group = self._group
        moves = group.progress.moves
        ranks = self._collector.collect()
        alive = [each.progress for each in ranks.values() if each.state == "alive"]
        waiting = [each.progress for each in ranks.values() if each.state == "alive" and each.is_waiting]
        timeout = max((each.timeout for each in waiting), default=0.0) or self.timeout
        phases = {each.progress.phase for each in ranks.values() if not each.progress.finished}
        allowed = timeout + _CLOSING * (phases == {"end of run"})
        time_left = max((self._time_left(each, allowed) for each in alive if not group.heartbeat.lost), default=0.0)
        self._next_look = time.monotonic() + min(time_left, timeout / 2) - 4 * group.heartbeat.interval
        is_stalled = any(each.progress.should_move or each.progress.is_waiting for each in ranks.values())
        if group.progress.moves != moves or time_left > 0 or not is_stalled:
            return
        self._reported_at = moves
        summary = f"No progress for {timeout:g} s"
        if self._ends:
            self.reports.stall(ranks, summary, True, "time-out")
        else:
            self.reports.stall(ranks, summary, False, "pause", LEFT_ALONE)
        is_rank_0_gone = group.heartbeat.lost or ranks[0].state != "alive"
        if self._ends and is_rank_0_gone and group.heartbeat.stop_incident is None:
            shutdown.end_processes(group, also=list(ranks))

    def check_store(self) -> None:
        """Call this every second on another thread. The heartbeat waits for ever if the store's host has frozen."""
        group = self._group
        seconds = self.silence.check_store()
        is_stalled = group.progress.should_move or waits_for_peers(group.heartbeat.training_stack(), False)
        if self._ends and is_stalled and seconds > self.timeout + _HEARTBEAT_BUSY:
            self.silence.report_store(stops=True)
            group.heartbeat.end_process()

    def explain(self, error: BaseException) -> None:
        """Report why a collective has failed on this rank."""
        group = self._group
        self._is_failing = True
        if group.world_size == 1 or not is_communication_error(error) or group.heartbeat.peer_has_left:
            return
        self.sigterm.hold()
        own = self._collector.with_history(group.rank, self._collector.own(error))
        with suppress(RuntimeError):
            self._collector.publish(error)
        # The peer's sockets close just before it is gone, and the other ranks need time to publish their stacks.
        time.sleep(0.2)
        seen = self._collector.collect()
        ranks = {rank: replace(each, state="dead") if each.state == "silent" else each for rank, each in seen.items()}
        ranks[group.rank] = own
        states = {each.state for each in ranks.values()}
        is_unreported = self.reports.open_warning is None
        if self._got_sigterm() or self.sigterm.has_come:  # A launcher sends it when a rank has died, too.
            is_news = "dead" in states and is_unreported and difference_of(ranks) is not None
        else:
            has_exited = any(each.state == "finished" and not each.progress.is_needed for each in ranks.values())
            is_news = "dead" in states or (is_unreported and (has_exited or difference_of(ranks) is not None))
        if group.heartbeat.peer_has_left:
            return
        if is_news:
            self.reports.failure(ranks)
            group.wait_for_report()  # Another rank may be the one that reports.
        elif is_unreported and own.progress.idle > min(group.timeout, 2 * self.timeout) / 2:
            self.reports.stall(ranks, f"A wait failed after {own.progress.idle:.0f} s", True, "failed wait")

    def close(self, error: BaseException | None) -> None:
        """Call this at the end of each run."""
        if error is None:
            self.reports.end_pause(has_finished=True)
        if self._ends and isinstance(error, NanWatchError) and error.incident.kind == "hang":
            # A peer's exit has unblocked this rank, which must exit too.
            shutdown.end_processes(self._group, also=error.incident.ranks)
