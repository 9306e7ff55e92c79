"""Writing ``incidents.jsonl``. What earlier runs wrote there stays."""

import os
from pathlib import Path

from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.utils.files import replacing


def append(path: Path, incident: Incident) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab+", buffering=0) as log:
        size = log.seek(0, os.SEEK_END)
        log.seek(max(0, size - 1))
        line = (b"" if log.read(1) in (b"", b"\n") else b"\n") + incident.to_json().encode() + b"\n"
        if log.write(line) != len(line):
            log.truncate(size)
            raise OSError(f"the disk that holds {path} is full")


def amend(path: Path, old: Incident, new: Incident) -> None:
    """Replace the line of ``old`` with ``new``, or append ``new`` if that line is not there."""
    before, found, after = (path.read_bytes() if path.exists() else b"").rpartition(old.to_json().encode())
    if not found:
        return append(path, new)
    with replacing(path) as scratch:
        scratch.write_bytes(before + new.to_json().encode() + after)


def withdraw(path: Path, old: Incident) -> None:
    """Remove the line of ``old``, if it is there."""
    before, found, after = path.read_bytes().rpartition(old.to_json().encode() + b"\n")
    if found:
        with replacing(path) as scratch:
            scratch.write_bytes(before + after)
