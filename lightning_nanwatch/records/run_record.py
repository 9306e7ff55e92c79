"""The format of ``run_status.json``, which says whether a run is going, how it ended, and where each rank is."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from lightning_nanwatch.records.incident import utc_now
from lightning_nanwatch.records.memory import UNKNOWN, Memory

FILE_NAME = "run_status.json"
SCHEMA = 1


@dataclass(frozen=True)
class RankRow:
    """The fields are described in ``docs/commands.md``."""

    rank: int
    host: str | None = None
    pid: int | None = None
    pid_namespace: str = ""  # The process id means something only to a reader with the same host and namespace.
    device: str | None = None
    time: str | None = None
    state: str = "running"
    step: int = 0
    phase: str = "not arrived"
    idle_seconds: float = 0.0
    source: str | None = None
    memory: Memory = UNKNOWN

    def to_json(self) -> str:
        return json.dumps(asdict(self))


@dataclass(frozen=True)
class RunRecord:
    state: str
    time: str
    reason: str | None  # This says why the run was stopped, or has failed.
    ranks: list[RankRow]
    curves: str | None = None  # If the curves lie apart, this leads from the record's folder to theirs.


def write(path: Path, state: str, reason: str | None, rows: Iterable[str], curves: str | None = None) -> None:
    """Write a record from rows that are JSON already.

    It is written over the old one in one call. A scratch file would cost a shared disk more, and would trip up a
    program that copies or removes the folder at that moment.
    """
    head = json.dumps({"schema": SCHEMA, "state": state, "time": utc_now(), "reason": reason, "curves": curves})
    text = head.removesuffix("}") + ', "ranks": [\n' + ",\n".join(rows) + "\n]}\n"
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb", buffering=0) as file:
        file.write(text.encode().ljust(os.fstat(file.fileno()).st_size))


def read(path: Path) -> RunRecord:
    """Read a record, ignoring any fields that a later release has added.

    Raises:
        ValueError: If the file is no record, or is being written just now.
    """
    try:
        values = json.loads(path.read_bytes())
        rows = [_row(row) for row in values["ranks"]]
        return RunRecord(values["state"], values["time"], values["reason"], rows, values.get("curves"))
    except (TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError("it is not a run's record") from error


def _row(values: dict[str, Any]) -> RankRow:
    known = _known(RankRow, values)
    known["memory"] = Memory(**_known(Memory, values["memory"]))
    return RankRow(**known)


def _known(kind: type, values: dict[str, Any]) -> dict[str, Any]:
    return {each.name: values[each.name] for each in fields(kind) if each.name in values}
