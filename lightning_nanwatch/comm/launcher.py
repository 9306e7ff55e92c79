"""Runs jobs in child processes on this host, under a time limit, and leaves none of them behind.

``launch`` calls a function in a fresh interpreter, the host, which pays for the imports once and forks the children. So
the caller's script is never run again, and its threads, CUDA state and process group are not inherited. The host itself
must open no device.

A job is a generator. It yields a string to name the step that it begins, and anything else as a result. A child that
has finished or failed stays until the next run, with its connections open. Its peers therefore get no errors of their
own from that, unless it crashed.
"""

import faulthandler
import itertools
import math
import multiprocessing
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import IO, Any, Literal, TypeVar

from lightning_nanwatch.records.user_code import short, user_line
from lightning_nanwatch.utils import pickling
from lightning_nanwatch.utils.processes import how_it_died, is_running

Job = Callable[[], Iterator[object]]
T = TypeVar("T")

_STARTUP = 300.0  # The imports get this many seconds, as they can be slow on a network file system.
_GRACE = 0.5  # In this many seconds, a stuck child writes its stack, and a crash shows that has made a peer throw.
_HOST = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _host; _host(sys.argv[1])"


class LaunchError(RuntimeError):
    """The host has died or is stuck. This says nothing about the jobs."""


@dataclass
class Outcome:
    """How far one job came. The results before a failure are kept."""

    results: list[Any] = field(default_factory=list)
    step: str = "start-up"
    failure: Literal["crash", "error", "hang"] | None = None
    detail: str = ""  # The failure, in one line.
    line: str | None = None  # Where it hung, if that is in the user's code or a library.
    traceback: str = ""


def to_blame(outcomes: Mapping[int, Outcome]) -> list[int]:
    """The ranks with a group's most direct failure: a crash makes peers throw, and an error makes them wait."""
    for failure in ("crash", "error", "hang"):
        if ranks := [rank for rank, outcome in outcomes.items() if outcome.failure == failure]:
            return ranks
    return []


def launch(
    function: Callable[["Launcher"], T],
    timeout: float | None = None,
    environment: Mapping[str, str] | None = None,
    output: IO[bytes] | None = None,
) -> T:
    """Return what ``function`` returns in the host. The host and its children also end if the caller is killed.

    Args:
        function: It travels by cloudpickle, and so does its result.
        timeout: The seconds that the host may take, beyond an allowance for its imports.
        environment: The variables of the host and its children, if not the caller's.
        output: The file that gets all that they print, if not the caller's streams.

    Raises:
        LaunchError: If the function throws, or the host dies or is late.
    """
    path = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
    with tempfile.TemporaryDirectory(prefix="nanwatch-") as folder:
        Path(folder, "call").write_bytes(pickle.dumps(os.getpid()) + pickling.dumps(function))
        command = [sys.executable, "-u", "-c", _HOST, folder, *path]
        with subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True) as host:
            try:
                code = host.wait(None if timeout is None else timeout + _STARTUP)
            except subprocess.TimeoutExpired:
                raise LaunchError("the process that starts the ranks did not answer.") from None
            finally:
                _kill_group(host.pid)
                host.kill()
        if code:
            raise LaunchError(f"the process that starts the ranks died {how_it_died(code)}.")
        return pickle.loads(Path(folder, "result").read_bytes())


def _host(folder: str) -> None:
    launcher = Launcher(Path(folder))
    with open(launcher.folder / "call", "rb") as call:
        threading.Thread(target=_exit_with, args=(pickle.load(call),), daemon=True).start()
        function = pickle.load(call)
    try:
        (launcher.folder / "result").write_bytes(pickling.dumps(function(launcher)))
    finally:
        _end_children()
    os._exit(0)


def _exit_with(parent: int) -> None:
    while is_running(parent):
        time.sleep(0.2)
    _kill_group(os.getpid())
    os._exit(1)


def _kill_group(leader: int) -> None:
    with suppress(OSError, AttributeError):  # There may be no such group, or the system may have no process groups.
        os.killpg(leader, signal.SIGKILL)


def _end_children() -> None:
    children = multiprocessing.active_children()
    for child in children:
        child.kill()
    for child in children:
        child.join(2)  # The wait is limited because a child that is stuck in a driver cannot be killed.


@dataclass(frozen=True)
class Launcher:
    """Starts children in the host. They may use ``folder``, which is removed afterwards."""

    folder: Path

    def run(self, jobs: Mapping[int, Job], limit: float, stop_on_failure: bool = False) -> dict[int, Outcome]:
        """Run the jobs at the same time. One that yields nothing for ``limit`` seconds counts as hung."""
        _end_children()
        children = {rank: _Child(job, limit, self.folder / f"{rank}.stack") for rank, job in jobs.items()}
        end = math.inf
        while time.monotonic() < end and (busy := [child for child in children.values() if child.is_busy]):
            wait([child.pipe for child in busy], 0.1)
            for child in busy:
                child.check()
                if stop_on_failure and child.outcome.failure:
                    end = min(end, time.monotonic() + _GRACE)
        return {rank: child.outcome for rank, child in children.items()}


class _Child:
    """The host's view of one child."""

    def __init__(self, job: Job, limit: float, stack: Path) -> None:
        self.outcome = Outcome()
        self.is_busy = True
        self._limit = limit
        self._stack = stack
        stack.write_bytes(b"")
        self._deadline = time.monotonic() + _STARTUP  # A spawned child must first import torch.
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self.pipe, writer = context.Pipe(duplex=False)
        with writer:
            self._process = context.Process(target=_work, args=(job, limit, stack, writer, os.getpid()))
            self._process.start()

    def check(self) -> None:
        """Take one message, or else see whether the child has died or is late."""
        is_alive = self._process.is_alive()  # This is read first, so that a last message is not missed.
        if self.pipe.poll():
            with suppress(EOFError, OSError):
                return self._receive(*pickle.loads(self.pipe.recv_bytes()))
        # The dump of a late child's stack reads its other threads as they run, and that can crash it.
        was_late = time.monotonic() > self._deadline - 2 * _GRACE and self._stack.stat().st_size > 0
        if not (is_alive or was_late):
            self._end(failure="crash", detail=f"died {how_it_died(self._process.exitcode)}")
        elif not is_alive or time.monotonic() > self._deadline:
            stack = self._stack.read_text(errors="replace")
            frames = [(file, int(number)) for file, number in re.findall(r'File "([^"]+)", line (\d+)', stack)]
            self._end(failure="hang", detail=f"no answer within {self._limit:g} s", line=_line(frames))

    def _receive(self, kind: str, value: Any) -> None:
        self._deadline = time.monotonic() + self._limit + _GRACE
        if kind == "end":
            self._end(**value)
        elif isinstance(value, str):
            self.outcome.step = value
        else:
            self.outcome.results.append(value)

    def _end(self, **fields: object) -> None:
        vars(self.outcome).update(fields)
        self.is_busy = False


def _line(frames: Iterable[tuple[str, int]]) -> str | None:
    line = user_line(frame for frame in frames if frame[0] != "<string>")  # That is the host's command line.
    return short(*line) if line else None


def _work(job: Job, limit: float, stack: Path, pipe: Connection, host: int) -> None:
    os.dup2(2, 1)  # Libraries log to standard output, which is kept for the host's report.
    lifeline = threading.Thread(target=_exit_with, args=(host,))
    lifeline.start()
    with stack.open("wb") as stack_file:
        try:
            for item in itertools.chain(["start-up"], job()):
                faulthandler.dump_traceback_later(limit, file=stack_file)
                pipe.send_bytes(pickling.dumps(("item", item)))
            pipe.send(("end", {}))
        except BaseException as error:
            pipe.send(("end", _describe(error)))
        lifeline.join()


def _describe(error: BaseException) -> dict[str, object]:
    frames = traceback.extract_tb(error.__traceback__)
    line = _line((frame.filename, frame.lineno or 0) for frame in reversed(frames))
    where = f" at {line}" if line else ""
    detail = " ".join(f"{type(error).__name__}{where}: {error}".split())[:400]
    return {"failure": "error", "detail": detail, "traceback": traceback.format_exc(-4)}
