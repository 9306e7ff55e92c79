"""Writes the report for a run that has stopped moving, and turns it into a note if the run moves again."""

import time
from dataclasses import dataclass

from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.liveness import judge
from lightning_nanwatch.liveness.rank_status import RankStatus
from lightning_nanwatch.records.console import logger
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.reporting.message import plain
from lightning_nanwatch.reporting.responder import Responder


@dataclass(frozen=True)
class _Pause:
    warning: Incident
    is_written_here: bool
    moves: int
    exchanges: int
    began: float


class HangReports:
    """Several ranks may see the same thing, and the first of them reports it."""

    def __init__(self, group: RankGroup, responder: Responder) -> None:
        self._group = group
        self._responder = responder
        self._pause: _Pause | None = None
        group.heartbeat.hear = lambda incident: self._note_pause(incident, is_written_here=False)
        responder.sinks.append(self.note_written)
        host, port = group.placement.address or ("the rendezvous", None)
        self._address = host if port is None else f"{host}:{port}"

    @property
    def open_warning(self) -> Incident | None:
        """The warning for a pause that still lasts."""
        return None if self._pause is None else self._pause.warning

    def stall(self, ranks: dict[int, RankStatus], summary: str, stops: bool, occasion: str, advice: str = "") -> None:
        group = self._group
        if not group.claim(f"{occasion}/{ranks.get(0, ranks[group.rank]).progress.moves}"):
            return
        if self._are_missing(ranks):
            incident = judge.missing(ranks, self._address, group.is_cut_off, stops)
        else:
            incident = judge.hang(ranks, summary, stops, queued=group.device.type != "cpu")
        self.tell(incident.with_evidence(remedy=f"{incident.evidence.remedy}{advice}"), ranks)

    def failure(self, ranks: dict[int, RankStatus]) -> None:
        """Report a death, a mismatch or a wait for a rank that has gone, which show long before any time-out."""
        if not self._group.claim("death"):
            return
        difference = judge.difference_of(ranks) if self._responder.wants("collective_mismatch") else None
        if difference is not None:
            incident = judge.mismatch(ranks, difference)
        elif any(each.state == "dead" for each in ranks.values()):
            incident = judge.death(ranks)
        else:
            incident = judge.hang(ranks, "A rank waited for ranks that have finished", stops=True, queued=False)
        self.tell(incident, ranks)

    def mention_arrivals(self, ranks: dict[int, RankStatus]) -> None:
        if self._are_missing(ranks) and self._group.claim("arrivals"):
            logger.info(plain(f"NanWatch: {judge.arrivals(ranks, self._address, self._group.is_cut_off)}."))

    def _are_missing(self, ranks: dict[int, RankStatus]) -> bool:
        """Under NCCL a rank may pass the rendezvous alone, and wait at its first collective instead."""
        states = {each.state for each in ranks.values()}
        return "missing" in states and "dead" not in states and self._group.progress.phase != "start-up"

    def tell(self, incident: Incident, ranks: dict[int, RankStatus]) -> None:
        rank_0_listens = 0 in ranks and ranks[0].state == "alive"
        if (written := self._responder.tell(incident, rank_0_listens)) is not None:
            self.note_written(written)

    def note_written(self, incident: Incident) -> None:
        self._note_pause(incident, is_written_here=True)

    def _note_pause(self, incident: Incident, is_written_here: bool) -> None:
        progress = self._group.progress
        if incident == self.open_warning and not is_written_here:
            return
        if incident.severity == "warning" and incident.kind in ("hang", "uneven_batches"):
            began = time.monotonic() - progress.idle
            self._pause = _Pause(incident, is_written_here, progress.moves, progress.exchanges, began)

    def end_pause(self, has_finished: bool = False, got_sigterm: bool = False) -> None:
        """Turn the warning into a note if the run has moved. A handler of SIGTERM can move a stuck run a little."""
        pause = self._pause
        progress = self._group.progress
        if pause is None:
            return
        has_moved = progress.exchanges != pause.exchanges if got_sigterm else progress.moves != pause.moves
        if has_moved or has_finished:
            self._pause = None
            if pause.is_written_here:
                self._responder.revise(pause.warning, judge.moved_again(pause.warning, time.monotonic() - pause.began))
