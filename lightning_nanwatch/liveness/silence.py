"""Warns of a rank or a node whose heartbeat has stopped, before NCCL aborts the job a minute after a network error.

It ends no process, because a rank that holds the GIL is silent too.
"""

import sys

from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.liveness import judge
from lightning_nanwatch.liveness.hang_reports import HangReports
from lightning_nanwatch.liveness.rank_status import RankStatus
from lightning_nanwatch.liveness.status import StatusCollector
from lightning_nanwatch.reporting.responder import Responder

_SECONDS = 14.0  # A rank is reported when it has been silent for about this long.
_STUCK = 2
_SUMMARY = "A rank has stopped answering"


class Silence:
    def __init__(
        self, group: RankGroup, responder: Responder, collector: StatusCollector, reports: HangReports
    ) -> None:
        self._group = group
        self._responder = responder
        self._collector = collector
        self._reports = reports
        self._has_looked = False
        self._last_beat = -1
        self._stuck_for = 0

    def check_neighbour(self, seconds: float) -> None:
        """``seconds`` is how long the next rank has been silent. Confirming that takes four more heartbeats."""
        is_due = seconds > max(_SECONDS - 4 * self._group.heartbeat.interval, 0)
        if is_due and not self._has_looked and self._reports.open_warning is None:
            ranks = self._collector.collect()
            if any(each.state == "silent" for each in ranks.values()):
                self._reports.stall(ranks, _SUMMARY, False, "pause")
        self._has_looked = is_due

    def check_store(self) -> int:
        """Call this every second. Return for how many the heartbeat has waited for one answer of the store."""
        group = self._group
        frame = sys._current_frames().get(group.heartbeat.ident or 0)
        is_in_store = frame is not None and frame.f_globals["__name__"].startswith("lightning_nanwatch.comm.")
        is_stuck = is_in_store and group.progress.beat == self._last_beat and not group.heartbeat.over
        self._last_beat = group.progress.beat
        self._stuck_for = self._stuck_for + 1 if is_stuck else 0
        group.heartbeat.is_stuck = self._stuck_for > _STUCK
        if is_stuck:
            group.heartbeat.measure_idle()
        if self._stuck_for == int(_SECONDS):
            self.report_store(stops=False)
        return self._stuck_for

    def report_store(self, stops: bool) -> None:
        """The first rank of another host reports, since rank 0's whole node may be gone, and otherwise rank 1."""
        group = self._group
        elsewhere = (each.rank for each in group.members if each.host != group.members[0].host)
        if group.rank == next(elsewhere, 1):
            host = RankStatus(group.heartbeat.host or group.progress, "silent")
            incident = judge.hang({0: host, group.rank: self._collector.own()}, _SUMMARY, stops, queued=False)
            found = "the store that rank 0 or its node's launcher hosts does not answer"
            self._reports.note_written(self._responder.write_here(incident.with_evidence(found=found)))
