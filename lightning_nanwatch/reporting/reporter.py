"""Records a run's incidents on rank 0: on disk first, then on the console, and then in any other sinks."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from pathlib import Path

from lightning_nanwatch.records.console import logger
from lightning_nanwatch.records.incident import Incident, record_key
from lightning_nanwatch.records.incident_log import FILE_NAME
from lightning_nanwatch.records.internal_errors import InternalErrors
from lightning_nanwatch.reporting import incident_file
from lightning_nanwatch.reporting.message import notes_in_brief, one_line, plain

MAX_LINES = 1000  # After this many lines in one run's log, incidents are only counted, in one line for each kind.
MAX_BRIEF = 20  # The console shows at most this many incidents of one kind.


class Reporter:
    """Writes and shows incidents. It is safe to call from any thread.

    Args:
        writes_notes: If this is false, notes are written only once there is a warning or an error too.
    """

    def __init__(
        self,
        folder: Path,
        writes_notes: bool = True,
        on_incident: Callable[[Incident], object] | None = None,
        sinks: Sequence[Callable[[Incident], None]] = (),
    ) -> None:
        self.path = folder / FILE_NAME
        self._on_incident = on_incident
        self._unwritten: list[tuple[Incident, Incident | None]] | None = None if writes_notes else []
        self._sinks = sinks
        self._errors = InternalErrors()
        self._lock = threading.RLock()
        self._lines = 0
        self._provisional: Incident | None = None
        self._written: dict[Hashable, Incident] = {}
        self._repeats: Counter[Hashable] = Counter()
        self._shown: Counter[Hashable] = Counter()
        self._totals: Counter[str] = Counter()
        self._summed_up = 0  # The totals were last shown when the log had this many lines.
        self._notes: list[tuple[float, Incident]] = []

    def first_finding(self, incident: Incident) -> None:
        """Put what is known so far on disk. The next ``record`` replaces it."""
        with self._lock:
            if self._lines < MAX_LINES:
                self._write(incident, self._superseded(incident))
                self._provisional = incident

    def _superseded(self, incident: Incident) -> Incident | None:
        return self._provisional if self._provisional and self._provisional.kind == incident.kind else None

    def record(self, incident: Incident, key: Hashable = None) -> None:
        """Write an incident. One with the ``key`` of an earlier one only adds to that one's count."""
        with self._lock:
            if key not in self._written and self._lines >= MAX_LINES and incident.action != "raise":
                key = incident.kind
            if key is not None and key in self._written:
                return self.repeat(key)
            replaced = self._superseded(incident)
            self._write(incident, replaced)
            self._provisional = None if replaced else self._provisional
            self._lines += 1
            self._totals[incident.kind] += 1
            if key is not None:
                self._written[key] = incident
            self._show(incident)
            self._pass_on(incident)

    def revise(self, old: Incident, new: Incident) -> None:
        """Replace an incident that later events have changed, and say so at once."""
        with self._lock:
            self._unwritten = None  # The old one was written, so the folder exists.
            self._write(new, old)
            self._written = {key: new if each == old else each for key, each in self._written.items()}
            logger.info(notes_in_brief([new], str(self.path)))
            self._pass_on(new)

    def _pass_on(self, incident: Incident) -> None:
        for sink in list(self._sinks):
            with self._errors.tolerated("pass an incident to the loggers"):
                sink(incident)
        try:
            if self._on_incident is not None:
                self._on_incident(incident)
        except Exception as error:
            self._errors.warn_once("on_incident", plain(f"on_incident raised {error!r}. Training goes on."))

    def repeat(self, key: Hashable) -> None:
        with self._lock:
            if key in self._written:
                self._repeats[key] += 1
                self._totals[self._written[key].kind] += 1

    def _write(self, incident: Incident, replaced: Incident | None = None) -> None:
        if self._unwritten is not None:
            self._unwritten.append((incident, replaced))
            if incident.severity != "note" or incident.action != "warn":
                held = self._unwritten
                self._unwritten = None
                for each in held:
                    self._write(*each)
            return
        with self._errors.tolerated(f"write to {self.path}"):
            if replaced is None:
                incident_file.append(self.path, incident)
            else:
                incident_file.amend(self.path, replaced, incident)

    def _show(self, incident: Incident) -> None:
        """Log an incident in full if it says something new, and otherwise in one line."""
        indices = tuple(record_key(sample) for sample in incident.samples)
        news = (
            incident.kind,
            incident.stage,
            incident.origin,
            incident.cause,
            incident.source,
            incident.module,
            indices,
        )
        level = logging.ERROR if incident.severity == "error" or incident.action == "raise" else logging.WARNING
        if incident.action == "raise":
            self.show_notes()
        self._shown[news] += 1
        self._shown[incident.kind] += 1
        if incident.severity == "note" and incident.action == "warn":
            self._notes.append((time.monotonic(), incident))
        elif incident.action == "raise" or (self._shown[news] == 1 and self._shown[incident.kind] <= 5):
            logger.log(level, f"\n{incident.message}\n")
        elif self._shown[incident.kind] <= MAX_BRIEF:
            logger.log(level, one_line(incident))
        elif self._shown[incident.kind] == MAX_BRIEF + 1:
            logger.warning(f"NanWatch: further {incident.kind} incidents go only to {self.path}")

    def show_notes(self, after_seconds: float = 0) -> None:
        """Show the notes together, if the first of them has waited this long."""
        with self._lock:
            if self._notes and time.monotonic() - self._notes[0][0] >= after_seconds:
                notes = [note for _, note in self._notes]
                self._notes = []
                logger.info(notes_in_brief(notes, str(self.path) if self._unwritten is None else None))

    def flush(self) -> None:
        """Bring the counts on disk up to date."""
        with self._lock:
            repeats = self._repeats
            self._repeats = Counter()
            for key, more in repeats.items():
                old = self._written[key]
                self._written[key] = replace(old, count=old.count + more)
                self._write(self._written[key], old)

    def close(self) -> None:
        self.flush()
        self.show_notes()
        has_alarms = any(each.severity != "note" for each in self._written.values()) or self._lines > len(self._written)
        if has_alarms and self._lines > self._summed_up:
            self._summed_up = self._lines
            totals = ", ".join(f"{kind} ({count})" for kind, count in self._totals.items())
            logger.warning(plain(f"NanWatch: {totals}" + (f", written to {self.path}" if self.path.exists() else "")))
