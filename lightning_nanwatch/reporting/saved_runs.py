"""Finding what runs have left under a path. Imports neither torch nor NumPy."""

import os
import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.incident_log import find_logs, parse_log
from lightning_nanwatch.reporting.message import headline, plain

CURVE_RUN = re.compile(r"rank_[0-9]+|band_(min|median|max)")


@dataclass
class SavedRun:
    folder: Path  # The trainer's log folder, which holds the curves.
    log: Path | None = None
    incidents: list[Incident] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # A sentence for each thing that could not be read.
    bundles: dict[str, Path] = field(default_factory=dict)  # The bundles that look complete, by name.


def find_runs(path: Path) -> list[SavedRun]:
    """Every run at or under ``path``: those with an incident log, oldest first, then those with curves only."""
    runs = [_read(log) for log in find_logs(path)]
    known = {run.folder.resolve() for run in runs}
    folders = sorted({each.parent for each in path.rglob("rank_*") if _is_curve_run(each)})
    runs += [SavedRun(folder) for folder in folders if folder.resolve() not in known]
    return runs or [SavedRun(_parent(path) if path.resolve().name == "nanwatch" else path)]


def text_of(incident: Incident) -> str:
    """The message as it was printed, and how often it happened."""
    repeats = f"\n  Count    {incident.count} times" if incident.count != 1 else ""
    return plain(f"{incident.message or headline(incident)}{repeats}")


def _is_curve_run(folder: Path) -> bool:
    return bool(CURVE_RUN.fullmatch(folder.name)) and any(folder.glob("*tfevents*"))


def _parent(folder: Path) -> Path:
    return Path(os.path.normpath(folder / os.pardir))


def _read(log: Path) -> SavedRun:
    beside = any(map(_is_curve_run, log.parent.glob("rank_*")))
    above = log.parent.resolve().name == "nanwatch" or any(map(_is_curve_run, _parent(log.parent).glob("rank_*")))
    run = SavedRun(_parent(log.parent) if above and not beside else log.parent, log)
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
    return run
