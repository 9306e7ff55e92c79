"""From a finding to its consequence: silenced, written and passed over, or written and raised."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from lightning_nanwatch.comm.rank_group import Run
from lightning_nanwatch.records.incident import SEVERITIES, Incident, NanWatchError
from lightning_nanwatch.records.progress import Progress
from lightning_nanwatch.reporting.message import render
from lightning_nanwatch.reporting.reporter import Reporter

_MOST_DEVICES = 64  # listed in one incident

Post = Callable[..., None]


@dataclass(frozen=True)
class Rules:
    """The kinds of incident that the user has silenced or made fatal."""

    silence: frozenset[str] = frozenset()
    fatal: frozenset[str] = frozenset()

    @classmethod
    def of(cls, silence: Iterable[str] | str, fatal: Iterable[str] | str) -> "Rules":
        quiet, deadly = (frozenset([each] if isinstance(each, str) else each) for each in (silence, fatal))
        for option, kinds in (("silence", quiet), ("fatal", deadly)):
            if unknown := kinds - SEVERITIES.keys():
                raise ValueError(f"`{option}` got {sorted(unknown)}. The kinds are: {', '.join(SEVERITIES)}.")
        if both := quiet & deadly:
            raise ValueError(f"{sorted(both)} cannot be in both `silence` and `fatal`.")
        return cls(quiet, deadly)


def incident_folder(run: Run, dirpath: str | None) -> Path:
    """Incidents need a file system that can append and rename, so a remote log folder does not get them."""
    if dirpath is not None:
        return Path(dirpath).expanduser().absolute()
    return Path("nanwatch").absolute() if "://" in run.log_dir else Path(run.log_dir, "nanwatch").absolute()


class Responder:
    def __init__(self, run: Run, rules: Rules, folder: Path) -> None:
        self._run, self.rules, self.folder = run, rules, folder
        self.reporter = Reporter(folder) if run.rank == 0 else None
        # What is known decides whether the ranks meet to diagnose, so only what they all know goes into the first.
        self._known_to_all: set[Hashable] = set()
        self._known_alone: set[Hashable] = set()
        #: A finding of a fatal kind from the mailbox. The ranks stop on it at their next exchange, or at the end.
        self.pending_stop: Incident | None = None
        #: Called on every rank with an incident that is about to stop the run. It may add to it.
        self.before_stop: Callable[[Incident], Incident] = lambda incident: incident
        #: Called before a non-finite value is written up, for warnings that were held back and belong ahead of it.
        self.before_nonfinite: list[Callable[[], None]] = [run.mailbox.collect]
        run.heartbeat.record = self._record_posted

    @property
    def _known(self) -> set[Hashable]:
        return self._known_alone if self._run.is_alone else self._known_to_all

    def complete(self, incident: Incident, progress: Progress | None = None) -> Incident:
        """Fill in when and where it happened, unless the check has said so, and write the message."""
        run, progress = self._run, progress or self._run.progress
        members = [run.members[rank] for rank in incident.ranks[:_MOST_DEVICES]]
        incident = replace(
            incident,
            severity=incident.severity or SEVERITIES[incident.kind],
            stage=incident.stage or progress.stage,
            step=progress.step if incident.step is None else incident.step,
            epoch=progress.epoch if incident.epoch is None else incident.epoch,
            batch_idx=progress.batch_idx if incident.batch_idx is None else incident.batch_idx,
            world_size=run.world_size,
            devices=[{"rank": each.rank, "host": each.host, "device": each.device} for each in members],
            action="raise" if incident.kind in self.rules.fatal else incident.action,
        )
        return replace(incident, message=render(incident))

    def wants(self, kind: str) -> bool:
        return kind not in self.rules.silence

    def has_seen(self, key: Hashable) -> bool:
        """Whether this was reported before. If so, it is counted again."""
        if key in self._known and self.reporter is not None:
            self.reporter.repeat(key)
        return key in self._known

    def forget(self, key: Hashable) -> None:
        self._known.discard(key)

    def first_finding(self, incident: Incident) -> None:
        if self._run.is_alone:
            return
        if incident.kind == "nonfinite":
            for release in self.before_nonfinite:
                release()
        if self.reporter is not None and self.wants(incident.kind):
            self.reporter.first_finding(self.complete(incident))

    def report(self, incident: Incident, key: Hashable = None) -> None:
        """Every rank that is present calls this with the same incident. It raises if the action is to raise."""
        if not self.wants(incident.kind) or (key is not None and self.has_seen(key)):
            return
        if key is not None:
            self._known.add(key)
        incident = self.complete(incident)
        if self._run.is_alone:
            return self.abort(incident) if incident.action == "raise" else self.tell(incident)
        if incident.action == "raise":
            self.first_finding(incident)
            with self._run.errors.tolerated("leave a checkpoint"):
                incident = self.complete(self.before_stop(incident))
        if self.reporter is not None:
            self.reporter.record(incident, key)
        if incident.action == "raise":
            raise NanWatchError(incident)

    def warn(self, incident: Incident | None) -> None:
        """Report a kind of warning once, and count it after that."""
        if incident is not None:
            self.report(incident, key=incident.kind)

    def stop(self, incident: Incident | None) -> None:
        if incident is not None:
            self.report(replace(incident, action="raise"))

    def topic(
        self,
        label: str,
        judge: Callable[[dict[int, Any]], Incident | None],
        key: Callable[[Incident], Hashable] = attrgetter("kind"),
    ) -> Post:
        """Set up a comparison between the ranks for which none of them waits.

        Args:
            judge: Makes an incident, or None, of what each rank saw. It may run on another thread.
            key: Incidents with the same key are reported once, and counted after that.

        Returns:
            The function with which a rank posts what it sees, as in ``Mailbox.post``.
        """

        def judge_round(seen: dict[int, Any], places: dict[int, Progress]) -> None:
            if (incident := judge(seen)) is None or not self.wants(incident.kind):
                return
            incident = self.complete(incident, places[min(places.keys() & incident.ranks or places)])
            if incident.action == "raise":
                self.pending_stop = self.pending_stop or incident
            else:
                (self.reporter or Reporter(self.folder)).record(incident, key(incident))

        def post(look: Callable[[], Any], round: Hashable = None) -> None:
            self._run.mailbox.post(label, look, round)
            if self._run.world_size == 1:
                incident, self.pending_stop = self.pending_stop, None
                self.stop(incident)

        self._run.mailbox.subscribe(label, judge_round)
        return post

    def tell(self, incident: Incident, rank_0_listens: bool = True) -> None:
        """Report from one rank alone, on any thread, while the others may be anywhere."""
        if not self.wants(incident.kind):
            return
        incident = self.complete(incident)
        here = self.reporter is not None or not (rank_0_listens and self._run.rank_0_listens)
        if here:
            self._record_posted(incident)
        self._run.tell(incident, written=here)

    def abort(self, incident: Incident) -> None:
        """Stop the run from one rank alone."""
        if not self.wants(incident.kind):
            return
        incident = self.complete(replace(incident, action="raise"))
        if here := not self._run.rank_0_listens and self._run.claim("stop"):
            self._record_posted(incident)
        self._run.abort(incident, written=here)

    def _record_posted(self, incident: Incident) -> None:
        reporter = self.reporter or Reporter(self.folder)
        place = (incident.epoch, incident.batch_idx) if incident.kind == "nonfinite" else None
        reporter.record(incident, key=(incident.kind, incident.summary, incident.action, incident.step, place))

    def close(self) -> None:
        if self.pending_stop is not None:  # the run has ended for another reason first
            self._record_posted(self.pending_stop)
        if self.reporter is not None:
            self.reporter.close()
