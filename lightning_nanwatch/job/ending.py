"""Puts the bad end of a run into its record, and keeps its verdict for the exit."""

import threading
from collections.abc import Callable

from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.comm.waiting import is_communication_error
from lightning_nanwatch.job import verdict
from lightning_nanwatch.job.record import RecordKeeper
from lightning_nanwatch.liveness.judge import DEATH
from lightning_nanwatch.records.incident import Incident, NanWatchError
from lightning_nanwatch.reporting.message import outcome
from lightning_nanwatch.reporting.responder import Responder

_WRITING = 2.0  # The training thread may just be writing the record, and gets this many seconds for that.


class Ending:
    """``open_warning`` gives the warning for a pause that still lasts, which then explains the end."""

    def __init__(
        self, group: RankGroup, responder: Responder, record: RecordKeeper, open_warning: Callable[[], Incident | None]
    ) -> None:
        self._group = group
        self._responder = responder
        self._record = record
        self._open_warning = open_warning
        self.has_come = False  # This rank's own run has ended badly.
        self._is_written = threading.Event()

    def note_own(self, error: BaseException | None) -> None:
        """There is no ``error`` if the process is about to be ended, by the pack or by SIGTERM."""
        if self.has_come:
            return
        self.has_come = True
        try:
            self._write_own(error)
        finally:
            self._is_written.set()

    def _write_own(self, error: BaseException | None) -> None:
        group = self._group
        incident = error.incident if isinstance(error, NanWatchError) else self._cause()
        is_an_effect = error is not None and is_communication_error(error)
        reason = "SIGTERM" if error is None else type(error).__name__
        group.progress.state = self._note(incident, (is_an_effect and group.heartbeat.lost) or reason)
        self._record.publish(group.progress.state)
        is_unheard = group.is_cut_off or not group.heartbeat.rank_0_listens
        self._record.write_now(is_own_news=is_unheard and incident is not None and incident is self._responder.told)

    def note_posted(self) -> None:
        """Note at once the end that another rank has posted, because the launcher may kill this one at any moment."""
        heartbeat = self._group.heartbeat
        if self._record.outcome is None and (heartbeat.stop_incident is not None or heartbeat.peer_has_left):
            self._note(self._cause(), heartbeat.lost or "")
            self._record.write_now()

    def before_exit(self) -> None:
        """The process is about to end without its exit handlers."""
        self.note_own(None)
        self._is_written.wait(_WRITING)
        verdict.announce()

    def _note(self, incident: Incident | None, reason: str) -> str:
        """Return the run's state. ``reason`` is for a run that has ended with no incident."""
        is_a_stop = incident is not None and incident.action == "raise" and not _is_a_failure(incident)
        state = "stopped" if is_a_stop else "failed"
        dead = self._group.dead_local_peers()
        if self._record.outcome is None:
            self._record.gone = dead
        self._record.outcome = state, reason if incident is None else outcome(incident)
        if incident is not None:
            verdict.remember(incident, self._responder.log, is_urgent=bool(dead))
        return state

    def _cause(self) -> Incident | None:
        told = self._responder.told
        own_stop = told if told is not None and told.action == "raise" else None
        return self._group.heartbeat.stop_incident or self._responder.unraised_stop or own_stop or self._open_warning()


def _is_a_failure(incident: Incident) -> bool:
    """Whether the run would have ended there without the pack too."""
    return incident.kind in ("exception", "collective_mismatch") or incident.summary == DEATH
