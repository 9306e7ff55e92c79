"""Reads a run's record, and says what it means now. Imports neither torch nor NumPy."""

import socket
import time
from collections import Counter
from dataclasses import asdict, dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from lightning_nanwatch.records import run_record
from lightning_nanwatch.records.memory import gibibytes
from lightning_nanwatch.records.run_record import RankRow, RunRecord
from lightning_nanwatch.reporting.message import columns, plain
from lightning_nanwatch.utils.processes import is_running, pid_namespace

_SILENT_AFTER = 30.0  # A record that has not been written for this many seconds is that of a silent run.
_ROW_SILENT_AFTER = 12.0  # A row that is this much older than its record is that of a silent rank.
_MOST_ROWS = 16
_MEANINGS = {
    "running": "The run is going",
    "finished": "The run has finished",
    "stopped": "The run was stopped by NanWatch",
    "failed": "The run has failed",
    "lost": "The run is lost: its processes are gone or silent, and wrote no end",
}


@dataclass(frozen=True)
class RunStatus:
    folder: Path
    record: RunRecord
    state: str
    age: float  # The record was written this many seconds ago.
    rank_states: list[str]

    def to_dict(self) -> dict[str, Any]:
        ranks = [asdict(row) | {"state": state} for row, state in zip(self.record.ranks, self.rank_states, strict=True)]
        head = {"state": self.state, "reason": self.record.reason, "time": self.record.time}
        return head | {"folder": str(self.folder), "ranks": ranks}

    @property
    def sentence(self) -> str:
        reason = f": {self.record.reason.rstrip('.')}" if self.record.reason else ""
        when = f"{self.record.time[:19].replace('T', ' ')} UTC, {_duration(self.age)} ago"
        return plain(f"{_MEANINGS.get(self.state, self.state)}{reason}. Last heard at {when}.")

    def table(self) -> list[list[str]]:
        """A heading, and a row for each rank. Of many ranks, those that stand apart come first."""
        pairs = list(zip(self.record.ranks, self.rank_states, strict=True))
        if len(pairs) > _MOST_ROWS:
            alike = Counter((state, row.phase, row.source) for row, state in pairs)
            pairs.sort(key=lambda pair: alike[pair[1], pair[0].phase, pair[0].source])
        heading = [
            "rank",
            "state",
            "host",
            "pid",
            "step",
            "phase",
            "idle",
            "line",
            "process",
            "host memory",
            "device memory",
        ]
        rows = [heading, *(_cells(row, state) for row, state in pairs[:_MOST_ROWS])]
        used = [index for index in range(len(heading)) if any(row[index] for row in rows[1:])]
        return [[row[index] for index in used] for row in rows]

    @property
    def ranks_left_out(self) -> int:
        return max(0, len(self.record.ranks) - _MOST_ROWS)

    def text(self) -> str:
        more = f"\n  and {self.ranks_left_out} more ranks, which `nanwatch status --json` lists" * bool(
            self.ranks_left_out
        )
        return f"{self.sentence}\n\n{columns(self.table())}{more}"


def _cells(row: RankRow, state: str) -> list[str]:
    memory = row.memory
    idle = _duration(row.idle_seconds) if row.pid else None
    cells = [row.rank, state, row.host, row.pid, row.step, row.phase, idle, row.source]
    cells += [gibibytes(memory.process), memory.on_host, memory.on_device]
    return ["" if each is None else plain(str(each)).replace("\n", " ") for each in cells]


def _duration(seconds: float) -> str:
    """
    >>> _duration(12.4), _duration(200), _duration(9000)
    ('12 s', '3 min', '2.5 h')
    """
    if seconds < 120:
        return f"{max(seconds, 0):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def read_status(path: Path) -> RunStatus:
    """Read one ``run_status.json``.

    Raises:
        ValueError: If the file is no record.
    """
    try:
        return _judged(path, run_record.read(path))
    except ValueError:
        time.sleep(0.2)  # It may have been read in the middle of a write.
        return _judged(path, run_record.read(path))


def _judged(path: Path, record: RunRecord) -> RunStatus:
    try:
        age = (datetime.now(timezone.utc) - datetime.fromisoformat(record.time)).total_seconds()
        states = [_state_of(row, record, age) for row in record.ranks]
        is_alive = "running" in states or "finished" in states
        status = RunStatus(
            path.parent, record, "lost" if record.state == "running" and not is_alive else record.state, age, states
        )
        status.text()
    except (TypeError, AttributeError) as error:
        raise ValueError("it is not a run's record") from error
    return status


def _state_of(row: RankRow, record: RunRecord, age: float) -> str:
    if row.pid is None or row.time is None:
        return "missing"
    behind = (datetime.fromisoformat(record.time) - datetime.fromisoformat(row.time)).total_seconds()
    if record.state != "running":  # The record's end is written once, and a rank's own row may be a moment older.
        is_silent = row.state == "running" and record.state != "finished" and behind > _ROW_SILENT_AFTER
        return "silent" if is_silent else record.state if row.state == "running" else row.state
    is_here = (row.host, row.pid_namespace) == (socket.gethostname(), pid_namespace())
    if is_here and not is_running(row.pid):
        return "gone"
    return "silent" if age > _SILENT_AFTER or behind > _ROW_SILENT_AFTER else row.state


def find_records(path: Path) -> list[Path]:
    """Every record at or under ``path``, or beside it if it is a file, oldest first."""
    found = path.rglob(run_record.FILE_NAME) if path.is_dir() else path.parent.glob(run_record.FILE_NAME)
    return sorted(found, key=lambda each: (each.stat().st_mtime_ns, each))
