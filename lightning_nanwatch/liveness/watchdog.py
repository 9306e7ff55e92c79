"""Watches this rank's progress from the heartbeat thread, and looks at the others when it has stopped."""

import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from lightning_nanwatch.capture.events import Failed, IncidentWritten, on_event
from lightning_nanwatch.capture.loop import Framework, Loop
from lightning_nanwatch.comm import shutdown
from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.comm.waiting import is_communication_error
from lightning_nanwatch.liveness.judge import RankStatus, difference_of, hang, mismatch, moved_again
from lightning_nanwatch.liveness.sigterm import AfterSigterm
from lightning_nanwatch.liveness.stack_dumps import Sentry, offer_stack
from lightning_nanwatch.liveness.status import StatusCollector
from lightning_nanwatch.records.console import logger
from lightning_nanwatch.records.incident import Incident, NanWatchError
from lightning_nanwatch.records.options import Options
from lightning_nanwatch.records.progress import Progress
from lightning_nanwatch.reporting.responder import Responder
from lightning_nanwatch.utils.patches import Patches

_DEFAULT = 600.0  # This and the next two are in seconds.
_DIAGNOSIS = 300.0  # A run that is replaying a failed step gets this much longer.
_HEARTBEAT_BUSY = 15.0  # A report may keep a live heartbeat busy for this long.

_REPORTERS = 3  # This many ranks take turns to report, because the first of them may be the ones that hang.


@dataclass(frozen=True)
class _Pause:
    """A pause whose warning this rank has written."""

    warning: Incident
    moves: int
    began: float


class Watchdog:
    def __init__(
        self,
        loop: Loop,
        group: RankGroup,
        responder: Responder,
        options: Options,
        collector: StatusCollector,
        patches: Patches,
    ) -> None:
        self._group = group
        self._responder = responder
        self._collector = collector
        self._framework = loop.find(Framework)
        self._ends = options.hang_timeout is not None or "hang" in options.fatal
        self._timeout = options.hang_timeout or min(_DEFAULT, group.timeout / 2)

        self._reported_at = -1  # This is the value of ``progress.moves`` at the last hang that was reported.
        self._pause: _Pause | None = None
        self._sentry: Sentry | None = None
        self._after_sigterm: AfterSigterm | None = None
        self._start_optional_parts(patches)
        self._group.heartbeat.tasks.append(self._on_heartbeat)

    def _got_sigterm(self, functions: Iterable[str] = ()) -> bool:
        return self._framework is not None and self._framework.got_sigterm(functions)

    def _start_optional_parts(self, patches: Patches) -> None:
        group = self._group
        with group.errors.tolerated("watch for a rank that holds the GIL", "Other hangs are reported as usual."):
            if sys.platform == "linux" and group.local_peers:
                offer_stack(group, patches)
            elif sys.platform != "win32" and self._ends:
                self._sentry = Sentry(group, 1.1 * self._timeout + _HEARTBEAT_BUSY, patches)
        with group.errors.tolerated("watch for SIGTERM", "Hangs are reported as usual."):
            if group.world_size > 1:
                self._after_sigterm = AfterSigterm(group, self._collector, self._got_sigterm, patches)

    def _on_heartbeat(self) -> None:
        group = self._group
        heartbeat = self._group.heartbeat
        if self._sentry is not None:
            self._sentry.beat()
        with group.errors.tolerated("watch for hangs"):
            self._check_for_exits()
            if not heartbeat.over and group.progress.phase != "diagnosis":
                self._end_pause()
        if group.progress.idle < self._timeout / 2:
            return
        with group.errors.tolerated("watch for hangs"):
            if (stop := heartbeat.stop_incident) is not None:
                if self._ends and (stop.kind == "hang" or self._overdue(group.progress)):
                    shutdown.end_processes(group, also=stop.ranks if stop.kind == "hang" else [])
                return

            if heartbeat.lost is None:
                self._collector.publish()
            turn = min(group.rank, _REPORTERS) * (2 + 8 * heartbeat.interval)
            overdue = self._overdue(replace(group.progress, idle=group.progress.idle - turn))
            may_report = group.rank < _REPORTERS or heartbeat.lost
            if overdue and may_report and self._reported_at != group.progress.moves:
                self._investigate()

    def _check_for_exits(self) -> None:
        """Handle a rank that is stuck after SIGTERM, or has died, without waiting for the time-out.

        A death may raise no error on the other ranks, because the dead rank's loader workers keep its connections open.
        """
        group = self._group
        if self._after_sigterm is not None and self._after_sigterm.waits_in_vain():
            logger.error(f"NanWatch: rank {group.rank} got SIGTERM and waits for ranks that cannot come, so it exits.")
            shutdown.end_processes(group, also=[])
        is_idle = group.progress.idle > 0.5 and not group.heartbeat.over
        if is_idle and not self._got_sigterm() and self._collector.someone_died():
            self._report(self._collector.collect(), None, stops=True, once="death")

    @on_event
    def _recorded(self, event: IncidentWritten) -> None:
        if event.incident.kind == "hang" and event.incident.severity == "warning":
            progress = self._group.progress
            self._pause = _Pause(event.incident, progress.moves, time.monotonic() - max(progress.idle, self._timeout))

    def _end_pause(self, has_finished: bool = False) -> None:
        """Turn the warning for a pause into a note, if the run has moved since."""
        pause = self._pause
        if pause is not None and (has_finished or self._group.progress.moves != pause.moves):
            self._pause = None
            self._responder.revise(pause.warning, moved_again(pause.warning, time.monotonic() - pause.began))

    def _overdue(self, progress: Progress) -> bool:
        return progress.idle >= self._timeout + _DIAGNOSIS * (progress.phase == "diagnosis")

    def _investigate(self) -> None:
        group = self._group
        moves = group.progress.moves
        ranks = self._collector.collect()
        moving = any(each.state == "alive" and not self._overdue(each.progress) for each in ranks.values())
        if group.progress.moves != moves or (moving and not group.heartbeat.lost):
            return
        self._reported_at = moves
        self._report(ranks, self._timeout, self._ends, once=f"hang/{ranks[0].progress.moves}")
        is_rank_0_gone = group.heartbeat.lost or ranks[0].state != "alive"
        if self._ends and is_rank_0_gone and group.heartbeat.stop_incident is None:
            shutdown.end_processes(group, also=list(ranks))

    def _report(self, ranks: dict[int, RankStatus], seconds: float | None, stops: bool, once: str) -> None:
        if self._group.claim(once):
            difference = (
                difference_of(ranks) if seconds is None and self._responder.wants("collective_mismatch") else None
            )
            incident = hang(ranks, seconds, stops, queued=self._group.device.type != "cpu")
            incident = incident if difference is None else mismatch(ranks, difference)
            if (written := self._responder.tell(incident, rank_0_listens=ranks[0].state == "alive")) is not None:
                self._recorded(IncidentWritten(written))

    @on_event
    def _failed(self, event: Failed) -> None:
        """Report a mismatch or a peer that was killed, which show as a broken connection long before any time-out."""
        group = self._group
        if group.world_size == 1 or not is_communication_error(event.error) or group.heartbeat.peer_has_left:
            return
        with suppress(RuntimeError):
            self._collector.publish(event.error)
        # The peer's sockets close just before it is gone, and the other ranks need time to publish their stacks.
        time.sleep(0.2)
        seen = self._collector.collect()
        ranks = {rank: replace(each, state="dead") if each.state == "silent" else each for rank, each in seen.items()}
        ranks[group.rank] = self._collector.with_history(group.rank, self._collector.own(event.error))
        has_died = any(each.state == "dead" for each in ranks.values())
        if self._got_sigterm():  # A launcher sends it when a rank has died, and a scheduler when time is up.
            is_news = has_died and difference_of(ranks) is not None
        else:
            is_news = has_died or (self._reported_at < 0 and difference_of(ranks) is not None)
        if is_news and not group.heartbeat.peer_has_left:
            self._report(ranks, None, stops=True, once="death")
            # Another rank may be the one that reports, so this one waits for it.
            group.wait_for_report()

    def close(self, error: BaseException | None) -> None:
        self._group.heartbeat.tasks.remove(self._on_heartbeat)
        if error is None:
            self._end_pause(has_finished=True)
        if self._ends and isinstance(error, NanWatchError) and error.incident.kind == "hang":
            # A peer's exit has unblocked this rank, which must exit too.
            shutdown.end_processes(self._group, also=error.incident.ranks)
