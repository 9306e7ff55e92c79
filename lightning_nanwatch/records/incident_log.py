"""Reads ``incidents.jsonl``, which has one strict JSON object on each line."""

import json
import os
import warnings
from pathlib import Path

from lightning_nanwatch.records.folders import is_run_folder
from lightning_nanwatch.records.incident import SCHEMA, Incident

FILE_NAME = "incidents.jsonl"


def find_logs(path: str | os.PathLike[str]) -> list[Path]:
    """Return the path itself if it is a file, or else every incident log under it, oldest first."""
    path = Path(path)
    if not path.exists():
        if path.name == FILE_NAME and path.parent.is_dir():  # A run without incidents writes no log.
            return [log for log in find_logs(path.parent) if is_run_folder(log.parent)]
        if (folder := path.parent if path.name == FILE_NAME else path).name == "nanwatch" and folder.parent.is_dir():
            return []  # Without a logger, it does not make this folder either.
        raise FileNotFoundError(f"There is no incident log or log folder at {path}.")
    if not path.is_dir():
        return [path]
    return sorted(path.rglob(FILE_NAME), key=lambda log: (log.stat().st_mtime_ns, log))


def parse_log(log: Path) -> tuple[list[Incident], list[str]]:
    """Return the readable incidents in one file, and a warning for each damaged line or line from a newer release."""
    incidents = []
    problems = []
    for number, line in enumerate(log.read_bytes().decode("utf-8-sig", "replace").split("\n"), start=1):
        if not line.strip():
            continue
        try:
            values = json.loads(line)
            _require_shallow(values)
            incident = Incident.from_dict(values)
            if values["schema"] > SCHEMA:
                problems.append(f"{log}, line {number}, is from a newer release; upgrade to read all of it.")
            incidents.append(incident)
        except RecursionError:
            problems.append(f"{log}, line {number}, is nested too deeply to be an incident, and was left out.")
        except (ValueError, TypeError, KeyError):
            problems.append(f"{log}, line {number}, is truncated or is not an incident, and was left out.")
    return incidents, problems


def _require_shallow(value: object, levels: int = 16) -> None:
    """Raise for a value that ``json`` can still read, but that is too deep to copy or print."""
    if levels < 0:
        raise RecursionError
    if isinstance(value, (dict, list)):
        for each in value.values() if isinstance(value, dict) else value:
            _require_shallow(each, levels - 1)


def read_incidents(path: str | os.PathLike[str]) -> list[Incident]:
    """Read the incidents of a run, in the order in which they happened.

    Args:
        path: An ``incidents.jsonl``, or any folder above one. A run without incidents gives an empty list.

    Raises:
        FileNotFoundError: If ``path`` does not exist. A damaged line only draws a warning.
    """
    incidents = []
    for log in find_logs(path):
        readable, problems = parse_log(log)
        incidents += readable
        for problem in problems:
            warnings.warn(problem, stacklevel=2)
    return incidents
