"""Finding what runs have left under a path. Imports neither torch nor NumPy."""

import os
import re
import zipfile
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path

from lightning_nanwatch.records import run_record
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.incident_log import find_logs, parse_log
from lightning_nanwatch.reporting.message import headline, plain
from lightning_nanwatch.reporting.run_status import RunStatus, find_records, read_status

SHARED_RUN = "all_ranks"
CURVE_RUN = re.compile(r"rank_[0-9]+|band_(min|median|max)")
_EVENT_FILE = re.compile(r"events\.out\.tfevents\.([0-9]{10}\.[0-9]+)\.")


@dataclass
class SavedRun:
    folder: Path  # The trainer's log folder, which holds the curves.
    log: Path | None = None
    incidents: list[Incident] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # A sentence for each thing that could not be read.
    bundles: dict[str, Path] = field(default_factory=dict)  # The bundles that look complete, by name.
    status: RunStatus | None = None  # A run of an earlier release has none.
    curves_began: str = ""  # This UTC time is known if the curves lie apart. The log may also hold earlier runs then.

    @property
    def incidents_on_curves(self) -> list[Incident]:
        return [each for each in self.incidents if str(each.time) >= self.curves_began]


def find_runs(path: Path) -> list[SavedRun]:
    """Every run at or under ``path``: those with an incident log, oldest first, then those without one."""
    logs = find_logs(path)
    records = find_records(path) if path.parent.is_dir() else []
    runs = [_read(folder) for folder in dict.fromkeys(each.parent for each in records if not _has_log(each, logs))]
    runs = [*(_read(log.parent, log) for log in logs), *runs]
    known = {run.folder.resolve() for run in runs}
    folders = sorted({each.parent for each in path.rglob("rank_*") if _is_curve_run(each)})
    runs += [SavedRun(folder) for folder in folders if folder.resolve() not in known]
    return runs or [SavedRun(_parent(path) if path.resolve().name == "nanwatch" else path)]


def _has_log(record: Path, logs: list[Path]) -> bool:
    return any(log.parent == record.parent for log in logs)


def text_of(incident: Incident) -> str:
    """The message as it was printed, and how often it happened."""
    repeats = f"\n  Count    {incident.count} times" if incident.count != 1 else ""
    return plain(f"{incident.message or headline(incident)}{repeats}")


def _is_curve_run(folder: Path) -> bool:
    return bool(CURVE_RUN.fullmatch(folder.name)) and any(folder.glob("*tfevents*"))


def _parent(folder: Path) -> Path:
    return Path(os.path.normpath(folder / os.pardir))


def _read(folder: Path, log: Path | None = None) -> SavedRun:
    beside = any(map(_is_curve_run, folder.glob("rank_*")))
    above = folder.resolve().name == "nanwatch" or any(map(_is_curve_run, _parent(folder).glob("rank_*")))
    run = SavedRun(_parent(folder) if above and not beside else folder, log)
    if (record := folder / run_record.FILE_NAME).exists():
        try:
            run.status = read_status(record)
        except (OSError, ValueError) as error:
            run.problems.append(f"{record} cannot be read ({error}).")
    if run.status is not None and isinstance(way := run.status.record.curves, str):
        _follow(run, Path(os.path.realpath(folder / way)))
    if log is not None:
        _read_incidents(run, log)
    return run


def _follow(run: SavedRun, curves: Path) -> None:
    """Give the run the curves that its record names, if they are still there."""
    names = (_EVENT_FILE.match(each.name) for each in curves.glob(f"{SHARED_RUN}/*"))
    if seconds := [float(name[1]) for name in names if name]:
        run.folder = curves
        run.curves_began = datetime.fromtimestamp(min(seconds), timezone.utc).isoformat(timespec="milliseconds")


def _read_incidents(run: SavedRun, log: Path) -> None:
    try:
        run.incidents, run.problems = parse_log(log)
    except OSError as error:
        run.problems.append(f"{log} cannot be read ({error.strerror}).")
    for name in dict.fromkeys(str(each.bundle) for each in run.incidents if each.bundle):
        folder = log.parent / Path(name).name
        files = list(folder.glob("*.pt"))
        if not files:
            run.problems.append(f"The replay bundle {folder} is missing.")
        elif not all(map(zipfile.is_zipfile, files)):  # torch.save writes a zip file, whose index comes last.
            run.problems.append(f"The replay bundle {folder} is truncated.")
        else:
            run.bundles[name] = folder
