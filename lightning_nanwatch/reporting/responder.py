"""Completing an incident and getting it to rank 0's reporter, from all ranks together or from one rank alone."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from operator import attrgetter
from typing import Any, NoReturn

from lightning_nanwatch.comm import shutdown
from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.records.console import logger
from lightning_nanwatch.records.finding import Finding
from lightning_nanwatch.records.folders import Folders
from lightning_nanwatch.records.incident import KINDS, Incident, NanWatchError, record_key, utc_now
from lightning_nanwatch.records.incident_log import FILE_NAME
from lightning_nanwatch.records.options import Options
from lightning_nanwatch.records.progress import Progress
from lightning_nanwatch.reporting import incident_file
from lightning_nanwatch.reporting.message import one_line, render
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.utils.patches import weak_reference

_NOTES_WAIT = 600.0  # Notes are shown when the run ends, or this many seconds after the first of them.
_MOST_DEVICES = 64  # No more devices than this are listed in one incident.


class Responder:
    """The engine and the watchdog report through this. Checks only ask it, and set up a ``topic``."""

    def __init__(self, group: RankGroup, options: Options, folders: Folders, asks_for_curves: bool) -> None:
        self._group = group
        self.use_options(options)
        self.reporter: Reporter | None = None
        self.sinks: list[Callable[[Incident], None]] = []  # Rank 0 calls these with each incident that it writes.
        self.use_folders(folders.given(options.dirpath, asks_for_curves))
        self.told: Incident | None = None  # This rank has last reported this alone.
        self._provisional: Incident | None = None  # This rank has written this line, although it is not rank 0.
        self.exit_is_explained = False  # A check has said why this rank is leaving on an exception.

        # Whether a key is known decides whether the ranks meet to diagnose, so they must all know the same keys.
        self._known_to_all: set[Hashable] = set()
        self._known_alone: set[Hashable] = set()
        self._failed_at: dict[Hashable, int] = {}
        #: An incident of a fatal kind from the mailbox. The ranks stop on it at their next exchange, or at the end.
        self.pending_stop: Incident | None = None
        #: With a single rank nothing has to wait for an exchange, so this is called after every post.
        self.stop_on_pending: Callable[[], None] = lambda: None
        self.unraised_stop: Incident | None = None  # A signal's handler may end the run while this is being recorded.
        #: These are called before a stop is diagnosed or recorded.
        self.before_stop: list[Callable[[], None]] = []
        group.heartbeat.record = self._record_posted
        group.heartbeat.tasks.append(self._show_old_notes)

    def use_options(self, options: Options) -> None:
        self._silenced = options.silence
        self._fatal = options.fatal
        # A responder lasts until the process exits, and the user's function may hold a model or a dataset.
        self._on_incident = weak_reference(options.on_incident)

    def use_folders(self, folders: Folders) -> None:
        self.folders = folders
        self.folder = folders.incidents
        self.log = folders.incidents / FILE_NAME
        if self._group.rank == 0:
            self.reporter = Reporter(self.folder, folders.is_asked_for, self._call_user, self.sinks)

    def _call_user(self, incident: Incident) -> None:
        if (function := self._on_incident()) is not None:
            function(incident)

    def _show_old_notes(self) -> None:
        if self.reporter is not None:
            self.reporter.show_notes(_NOTES_WAIT)

    @property
    def _known(self) -> set[Hashable]:
        return self._known_alone if self._group.is_alone else self._known_to_all

    def complete(self, incident: Incident, progress: Progress | None = None) -> Incident:
        """Fill in when and where it happened, unless the check has said so, and write the message."""
        group = self._group
        progress = progress or group.progress
        members = [group.members[rank] for rank in incident.ranks[:_MOST_DEVICES] if rank < group.world_size]
        incident = replace(
            incident.redacted(),
            severity=incident.severity or KINDS[incident.kind],
            time=incident.time or utc_now(),
            stage=incident.stage or progress.stage,
            step=progress.step if incident.step is None else incident.step,
            epoch=progress.epoch if incident.epoch is None else incident.epoch,
            batch_idx=progress.batch_idx if incident.batch_idx is None else incident.batch_idx,
            world_size=group.world_size,
            devices=[{"rank": m.rank, "host": m.host, "device": m.device, "pid": m.pid} for m in members if m.pid],
            action="raise" if incident.kind in self._fatal else incident.action,
        )
        return replace(incident, message=render(incident))

    def wants(self, kind: str) -> bool:
        """False if the user has silenced this kind of incident."""
        return kind not in self._silenced

    def has_seen(self, key: Hashable) -> bool:
        """Return whether a finding with this key has been reported, and if so count it once more."""
        if key in self._known and self.reporter is not None:
            self.reporter.repeat(key)
        return key in self._known

    def is_known(self, key: Hashable) -> bool:
        """The same, without counting it."""
        return key in self._known

    def forget(self, key: Hashable) -> None:
        self._known.discard(key)

    def first_finding(self, incident: Incident) -> None:
        """Put what is known so far on disk. The next report of its kind replaces it."""
        if self.reporter is not None and not self._group.is_alone:
            self.reporter.first_finding(self.complete(incident))

    def report(self, incident: Incident, key: Hashable = None) -> None:
        """Record an incident, and raise if its action is to. Every rank that is present calls this."""
        if key is not None:
            if self.has_seen(key):
                return
            self._known.add(key)
        incident = self.complete(self._noting_repeats(incident))

        if self._group.is_alone:
            (self.abort if incident.action == "raise" else self.tell)(incident)
            return
        if incident.action == "raise":
            self._stop(incident, key)
        if self.reporter is not None:
            self.reporter.record(incident, key)

    def _stop(self, incident: Incident, key: Hashable) -> NoReturn:
        self.unraised_stop = incident
        self.prepare_stop()
        if self.reporter is not None:
            self.reporter.record(incident, key)
        self.unraised_stop = None
        raise NanWatchError(incident)

    def prepare_stop(self) -> None:
        for function in list(self.before_stop):
            function()

    def _noting_repeats(self, incident: Incident) -> Incident:
        """Say so if a record of this incident has made an earlier step fail."""
        step = self._group.progress.step
        records = set(map(record_key, incident.samples)) - {None}
        first_steps = {self._failed_at.setdefault(record, step) for record in records}
        return incident.with_evidence(failed_before=tuple(sorted(first_steps - {step})[:3]))

    def topic(
        self,
        label: str,
        judge: Callable[[dict[int, Any]], Incident | None],
        key: Callable[[Incident], Hashable] = attrgetter("kind"),
    ) -> Callable[..., None]:
        """Set up a comparison between the ranks for which none of them waits.

        Args:
            judge: Makes an incident, or None, from what each rank saw. It may run on another thread.
            key: Incidents with the same key are reported once, and counted after that.

        Returns:
            The function with which a rank posts what it sees. Its arguments are those of ``Mailbox.post``.
        """

        def judge_round(seen: dict[int, Any], places: dict[int, Progress]) -> None:
            if (incident := judge(seen)) is None or not self.wants(incident.kind):
                return
            incident = self.complete(incident, places[min(places.keys() & incident.ranks or places)])
            if incident.action == "raise":
                self.pending_stop = self.pending_stop or incident
            else:
                self._any_reporter().record(incident, key(incident))

        def post(look: Callable[[], Any], round: Hashable = None) -> None:
            self._group.mailbox.post(label, look, round)
            if self._group.world_size == 1:
                self.stop_on_pending()

        self._group.mailbox.subscribe(label, judge_round)
        return post

    def tell(self, incident: Incident, rank_0_listens: bool = True) -> Incident | None:
        """Report from one rank alone, on any thread, while the others may be anywhere.

        Returns:
            The incident as it was written, if this rank has written it.
        """
        if not self.wants(incident.kind):
            return None
        self.told = incident = self.complete(incident)
        is_heard = rank_0_listens and self._group.heartbeat.rank_0_listens and not self._group.is_cut_off
        if here := self.reporter is not None or not is_heard:
            self._record_posted(incident)
        if not shutdown.announce(self._group, incident, written=here) and not here:
            here = True
            self._record_posted(incident)
        if self._provisional is not None:
            with self._group.errors.tolerated(f"write to {self.log}"):
                incident_file.withdraw(self.log, self._provisional)
            self._provisional = None
        return incident if here else None

    def write_here(self, incident: Incident) -> Incident:
        """Report without the store, and return the incident as it was written."""
        self.told = incident = self.complete(incident)
        self._record_posted(incident)
        return incident

    def _write_at_once(self, incident: Incident) -> None:
        """Write a first finding on any rank, because NCCL aborts a process within 100 ms of a failed kernel."""
        incident = self.complete(incident)
        if self.reporter is not None:
            self.reporter.first_finding(incident)
        else:
            with self._group.errors.tolerated(f"write to {self.log}"):
                if self._provisional is None:
                    incident_file.append(self.log, incident)
                else:
                    incident_file.amend(self.log, self._provisional, incident)
                self._provisional = incident
        if self._group.errors.device_is_lost:
            logger.error(one_line(incident))

    def explain_exit(self, finding: Finding) -> None:
        """Report why this rank is leaving on an exception."""
        if finding.is_provisional:
            return self._write_at_once(finding.incident) if self.wants(finding.incident.kind) else None
        self.exit_is_explained = True
        if finding.is_duplicate:
            self._group.wait_for_report()
        else:
            self.tell(finding.incident)

    def revise(self, old: Incident, new: Incident) -> None:
        """Replace an incident that this rank has written."""
        self._any_reporter().revise(old, replace(new, message=render(new)))

    def _any_reporter(self) -> Reporter:
        return self.reporter or Reporter(self.folder, self.folders.is_asked_for)

    def abort(self, incident: Incident) -> None:
        """Stop the run from one rank alone."""
        if not self.wants(incident.kind):
            return
        incident = self.complete(replace(incident, action="raise"))
        self.prepare_stop()
        if here := not self._group.heartbeat.rank_0_listens and self._group.claim("stop"):
            self._record_posted(incident)
        shutdown.abort(self._group, incident, written=here)

    def _record_posted(self, incident: Incident) -> None:
        place = (incident.epoch, incident.batch_idx) if incident.kind == "nonfinite" else incident.source
        self._any_reporter().record(
            incident, key=(incident.kind, incident.summary, incident.action, incident.step, place)
        )

    def close(self) -> None:
        """End a run. What happens after it can still be reported, and ends in another call of this."""
        self.stop_on_pending = lambda: None
        if self.pending_stop is not None:  # The run has ended for another reason first.
            self._record_posted(self.pending_stop)
            self.pending_stop = None
        if self.reporter is not None:
            self.reporter.close()
