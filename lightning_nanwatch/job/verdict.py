"""Repeats the headline of the incident that has ended the run, after the tracebacks that follow its report.

Every rank does that, because any of them may be the last to print.
"""

import atexit
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from lightning_nanwatch.records.console import logger
from lightning_nanwatch.records.incident import Incident, utc_now
from lightning_nanwatch.reporting.message import headline, plain
from lightning_nanwatch.utils.files import shown


@dataclass
class _Verdict:
    line: str | None = None
    time: str = ""
    pid: int = 0
    is_urgent: bool = False
    #: A rank that a launcher has spawned leaves its verdict in this file, since the launcher's traceback comes last.
    launchers_file: str | None = None


_latest = _Verdict()


def remember(incident: Incident, log: Path, is_urgent: bool = False) -> None:
    """``is_urgent`` says that another rank has died, so that the launcher may kill this one before it exits."""
    _latest.is_urgent = is_urgent
    _keep(plain(f"{headline(incident)} The report is in {shown(log)}"), incident.time or utc_now())


def _keep(line: str, time: str) -> None:
    _latest.line = line
    _latest.time = time
    _latest.pid = os.getpid()
    if _latest.launchers_file is not None:
        with suppress(OSError):
            Path(_latest.launchers_file).write_text(line, encoding="utf-8")


def forget() -> None:
    """The program has gone on to another run."""
    _latest.line = None


def pass_to_launcher(file: str) -> None:
    _latest.launchers_file = file


def take_from_ranks(file: str) -> None:
    if line := Path(file).read_text(encoding="utf-8"):
        _keep(line, utc_now())


def after_traceback() -> None:
    if _latest.is_urgent:
        announce()


@atexit.register  # This is registered on import, so that it comes after the exit handlers of the program.
def announce() -> None:
    line = _latest.line
    forget()
    if line is None or _latest.pid != os.getpid() or _latest.launchers_file is not None:
        return
    logger.error(line)
    if file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        with suppress(OSError):
            _add_to_error_file(Path(file), line)


def _add_to_error_file(file: Path, line: str) -> None:
    """torchrun ends its own output with the call stack from the file whose time is the earliest."""
    stack = ""
    with suppress(OSError, ValueError, KeyError, TypeError):  # torch's `record` may have written the traceback.
        stack = json.loads(file.read_bytes())["message"]["extraInfo"]["py_callstack"]
    extra = {"py_callstack": stack + line, "timestamp": str(int(datetime.fromisoformat(_latest.time).timestamp()))}
    file.write_text(json.dumps({"message": {"message": line, "extraInfo": extra}}))
