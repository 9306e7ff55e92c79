"""Names the rank that the others are waiting for."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from typing_extensions import override

from lightning_nanwatch.callbacks.base import Part, PathLike, is_number, require
from lightning_nanwatch.checks.hang.judge import hang
from lightning_nanwatch.checks.hang.status import StatusCollector
from lightning_nanwatch.comm.heartbeat import BRIEF_WAIT
from lightning_nanwatch.comm.rank_group import backend_timeout
from lightning_nanwatch.engine.check import Monitor
from lightning_nanwatch.engine.session import Session
from lightning_nanwatch.records.console import logger
from lightning_nanwatch.records.incident import NanWatchError
from lightning_nanwatch.records.progress import Progress, RankStatus

_DEFAULT = 600.0  # seconds
_DIAGNOSIS = 300.0  # seconds more for a run that is replaying a failed step
_AFTER_SIGTERM = 10.0  # seconds
_JUDGES = 3  # ranks that take turns to report, in case those before them are the ones that hang


class HangWatchdog(Part):
    """Reports each rank's step, phase and stack when no rank has moved for a while, and names the one furthest behind.

    It talks through the c10d store, outside the stuck process group, and also names a rank that has died.

    Args:
        hang_timeout: Seconds without progress after which it reports, and then ends every rank with exit code 1.
            By default it reports after 10 minutes, or half the backend's time-out if that is less, and ends nothing.
        dirpath: Where incidents go. By default ``nanwatch/`` in the trainer's log folder.
        silence: Kinds of incident that are neither reported nor stop the run.
        fatal: Kinds of incident that stop the run, even as warnings.

    Example:
        >>> HangWatchdog(hang_timeout=300).hang_timeout
        300
    """

    def __init__(
        self,
        hang_timeout: float | None = None,
        *,
        dirpath: PathLike | None = None,
        silence: Sequence[str] = (),
        fatal: Sequence[str] = (),
    ) -> None:
        super().__init__(dirpath, silence, fatal)
        valid = hang_timeout is None or (is_number(hang_timeout) and 0 < hang_timeout < 1e8)
        require(valid, "hang_timeout", hang_timeout, "a number of seconds above 0, or None")
        self.hang_timeout = hang_timeout

    @override
    def _monitor(self, session: Session) -> Monitor | None:
        return _Watchdog(session, self.hang_timeout) if session.responder.wants("hang") else None


class _Watchdog(Monitor):
    def __init__(self, session: Session, timeout: float | None) -> None:
        super().__init__(session)
        self._ends = timeout is not None or "hang" in self.responder.rules.fatal
        self._timeout = timeout or min(_DEFAULT, backend_timeout(self.run.trainer) / 2)
        self._collector = StatusCollector(self.run, self._timeout, self._ends)
        self._reported_at = -1  # the move after which a hang has been reported
        self.run.heartbeat.tasks.append(self._on_heartbeat)

    def _on_heartbeat(self) -> None:
        """On the heartbeat thread."""
        run, heartbeat = self.run, self.run.heartbeat
        self._collector.keep_armed()
        if run.progress.idle > 0.5 and not heartbeat.over:
            with run.errors.tolerated("watch for hangs"):
                self._look_for_an_end()
        if run.progress.idle < self._timeout / 2:
            return
        with run.errors.tolerated("watch for hangs"):
            if heartbeat.stop_incident is not None:
                if heartbeat.stop_incident.kind == "hang" and self._ends:
                    run.end_processes(also=heartbeat.stop_incident.ranks)
                return
            if heartbeat.lost is None:
                self._collector.publish()
            turn = min(run.rank, _JUDGES) * (2 + 8 * heartbeat.interval)
            overdue = self._overdue(replace(run.progress, idle=run.progress.idle - turn))
            if overdue and self._reported_at != run.progress.moves and (run.rank < _JUDGES or heartbeat.lost):
                self._investigate()

    def _look_for_an_end(self) -> None:
        """Two cases in which no time-out need pass. A dead rank's loader workers keep its connections open."""
        run = self.run
        if run.progress.idle > _AFTER_SIGTERM and self._collector.stuck_on_sigterm():
            logger.error(f"NanWatch: rank {run.rank} got SIGTERM and is stuck in a collective, so it exits.")
            run.end_processes(also=[])
        if not run.trainer.received_sigterm and self._collector.someone_died():
            self._report(self._collector.collect(), None, stops=True, once="death")

    def _overdue(self, progress: Progress) -> bool:
        return progress.idle >= self._timeout + _DIAGNOSIS * (progress.phase == "diagnosis")

    def _investigate(self) -> None:
        run = self.run
        moves, ranks = run.progress.moves, self._collector.collect()
        moving = any(each.state == "alive" and not self._overdue(each.progress) for each in ranks.values())
        if run.progress.moves != moves or (moving and not run.heartbeat.lost):
            return
        self._reported_at = moves
        self._report(ranks, self._timeout, self._ends, once=f"hang/{ranks[0].progress.moves}")
        if self._ends and run.heartbeat.stop_incident is None and (run.heartbeat.lost or ranks[0].state != "alive"):
            run.end_processes(also=list(ranks))

    def _report(self, ranks: dict[int, RankStatus], seconds: float | None, stops: bool, once: str) -> None:
        if self.run.claim(once):
            self.responder.tell(hang(ranks, seconds, stops), rank_0_listens=ranks[0].state == "alive")

    @override
    def failed(self, error: BaseException) -> None:
        """A peer that was killed shows as a broken connection, long before any time-out."""
        run = self.run
        if run.trainer.received_sigterm:
            return  # the ranks were asked to go
        if run.world_size == 1 or not run.is_communication_error(error) or run.heartbeat.peer_has_left:
            return
        with suppress(RuntimeError):
            self._collector.publish(error)
        time.sleep(0.2)  # its sockets close a moment before it is gone, and the other survivors publish too
        ranks = {
            r: replace(e, state="dead") if e.state == "silent" else e for r, e in self._collector.collect().items()
        }
        ranks[run.rank] = self._collector.own(error)
        if any(each.state == "dead" for each in ranks.values()) and not run.heartbeat.peer_has_left:
            self._report(ranks, None, stops=True, once="death")
            run.channel.wait(
                lambda: run.heartbeat.over, BRIEF_WAIT, interruptible=False
            )  # until whoever reports it has

    @override
    def close(self, error: BaseException | None) -> None:
        self.run.heartbeat.tasks.remove(self._on_heartbeat)
        self._collector.close()
        if self._ends and isinstance(error, NanWatchError) and error.incident.kind == "hang":
            self.run.end_processes(also=error.incident.ranks)  # a peer's exit has freed this rank, which must end too
