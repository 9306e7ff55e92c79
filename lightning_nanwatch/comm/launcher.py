"""Runs jobs in child processes on this host, under a time limit, and leaves none of them behind.

A fresh interpreter, the host, pays for the imports once and forks a child for each job. So the caller's script is never
run again, and its threads, CUDA state and process group are not inherited. Jobs and results travel by cloudpickle.

A job is a generator. It yields a string to name the step that it begins, and anything else as a result. A child that
has finished or failed stays until the next run, with its connections open. Its peers therefore get no errors of their
own from that, unless it crashed.

Importing this imports no torch, so the host can make its imports while the caller makes its own.
"""

import faulthandler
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
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib import import_module
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Literal

import psutil

from lightning_nanwatch.records.user_code import short, user_line
from lightning_nanwatch.utils import pickling
from lightning_nanwatch.utils.processes import how_it_died, is_running

Job = Callable[[], Iterator[object]]

_STARTUP = 300.0  # The imports get this many seconds, as they can be slow on a network file system.
_GRACE = 0.5  # In this many seconds, a stuck child writes its stack, and a crash shows that has made a peer throw.
_DYING = 2.0  # A killed child is awaited for only this many seconds, since one that is stuck in a driver never ends.
_HOST = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import _host; _host(*sys.argv[1:3])"


class LaunchError(RuntimeError):
    """The host could not start, or has died. This says nothing about the jobs."""


@dataclass
class Outcome:
    """How far one job came. The results before a failure are kept."""

    results: list[Any] = field(default_factory=list)
    step: str = "start-up"
    failure: Literal["crash", "error", "hang"] | None = None
    detail: str = ""  # The failure, in one line.
    line: str | None = None  # Where an error or a hang was, if that is in the user's code or a library.
    traceback: str = ""


def to_blame(outcomes: Mapping[int, Outcome]) -> list[int]:
    """The ranks with a group's most direct failure: a crash makes peers throw, and an error makes them wait."""
    for failure in ("crash", "error", "hang"):
        if ranks := [rank for rank, outcome in outcomes.items() if outcome.failure == failure]:
            return ranks
    return []


class Launcher:
    """What ``open_launcher`` gives. The children may use ``folder``, which is removed afterwards."""

    def __init__(self, host: subprocess.Popen, folder: Path) -> None:
        self._host = host
        self.folder = folder

    def wait_until_ready(self) -> None:
        self._await(self.folder / "ready", _STARTUP)

    def run(self, jobs: Mapping[int, Job], limit: float, stop_on_failure: bool = False) -> dict[int, Outcome]:
        """Run the jobs at the same time. One that yields nothing for ``limit`` seconds counts as hung.

        Raises:
            LaunchError: If the host is not there.
        """
        pickled = {rank: pickling.dumps(job) for rank, job in jobs.items()}
        self.wait_until_ready()
        _put(self.folder / "request", (pickled, limit, stop_on_failure))
        self._await(self.folder / "reply", math.inf)
        outcomes = _take(self.folder / "reply")
        for outcome in outcomes.values():
            outcome.results = [pickle.loads(each) for each in outcome.results]
        return outcomes

    def _await(self, file: Path, seconds: float) -> None:
        _poll(lambda: file.exists() or self._host.poll() is not None, seconds)
        if not file.exists():
            code = self._host.poll()
            reason = f"was not ready after {seconds:g} s" if code is None else f"died {how_it_died(code)}"
            raise LaunchError(f"the process that starts the ranks {reason}.")


@contextmanager
def open_launcher(
    preload: Sequence[str], output: int, environment: Mapping[str, str] | None = None
) -> Iterator[Launcher]:
    """Start the host without waiting for it. It ends with all its children after the block, or if the caller is killed.

    Args:
        preload: The modules to import once for all children, outside any time limit of theirs.
        output: The file descriptor that gets all that they print.
        environment: Their environment variables, if not the caller's.
    """
    path = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
    with (
        tempfile.TemporaryDirectory(prefix="nanwatch-") as folder,
        subprocess.Popen(
            [sys.executable, "-u", "-c", _HOST, folder, " ".join(preload), *path],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
        ) as host,
    ):
        try:
            yield Launcher(host, Path(folder))
        finally:
            children = psutil.Process(host.pid).children() if host.poll() is None else []
            _kill_group(host.pid)
            host.kill()
            _poll(lambda: not any(is_running(child.pid) for child in children), _DYING)


def _kill_group(leader: int) -> None:
    with suppress(OSError, AttributeError):  # The group may be gone, or the system may have no process groups.
        os.killpg(leader, signal.SIGKILL)


def _poll(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)


def _put(file: Path, value: object) -> None:
    draft = file.with_suffix(".part")
    draft.write_bytes(pickle.dumps(value))
    draft.replace(file)


def _take(file: Path) -> Any:
    value = pickle.loads(file.read_bytes())
    file.unlink()
    return value


def _host(folder_name: str, preload: str) -> None:
    folder = Path(folder_name)
    _import(preload)
    threading.Thread(target=_exit_with_caller, daemon=True).start()
    (folder / "ready").touch()
    while True:
        _poll((folder / "request").exists, math.inf)
        jobs, limit, stop_on_failure = _take(folder / "request")
        for earlier in multiprocessing.active_children():
            earlier.kill()
        _poll(lambda: not multiprocessing.active_children(), _DYING)
        children = {rank: _Child(job, limit, folder / f"{rank}.stack", preload) for rank, job in jobs.items()}
        _supervise(list(children.values()), stop_on_failure)
        _put(folder / "reply", {rank: child.outcome for rank, child in children.items()})


def _import(modules: str) -> None:
    for module in modules.split():
        import_module(module)


def _exit_with_caller() -> None:
    os.read(0, 1)  # This returns only when the caller's end of the pipe closes.
    _kill_group(os.getpid())
    os._exit(1)


def _supervise(children: list["_Child"], stop_on_failure: bool) -> None:
    end = math.inf
    while time.monotonic() < end and (busy := [child for child in children if child.is_busy]):
        wait([child.pipe for child in busy], 0.1)
        for child in busy:
            child.check()
            if stop_on_failure and child.outcome.failure:
                end = min(end, time.monotonic() + _GRACE)


class _Child:
    """The host's view of one child."""

    def __init__(self, job: bytes, limit: float, stack: Path, preload: str) -> None:
        self.outcome = Outcome()
        self.is_busy = True
        self._limit = limit
        self._stack = stack
        self._deadline = time.monotonic() + _STARTUP
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self.pipe, writer = context.Pipe(duplex=False)
        with writer:
            self._process = context.Process(target=_work, args=(job, limit, stack, preload, writer))
            self._process.start()

    def check(self) -> None:
        """Take one message, or else see whether the child has died or is late."""
        is_alive = self._process.is_alive()  # This is read first, so that a last message is not missed.
        if self.pipe.poll():
            with suppress(EOFError, OSError):
                return self._receive(*self.pipe.recv())
        if not is_alive:
            self._end(failure="crash", detail=f"died {how_it_died(self._process.exitcode)}")
        elif time.monotonic() > self._deadline:
            stack = self._stack.read_text(errors="replace") if self._stack.exists() else ""
            frames = [(file, int(number)) for file, number in re.findall(r'File "([^"]+)", line (\d+)', stack)]
            self._end(failure="hang", detail=f"no answer within {self._limit:g} s", line=_line(frames))

    def _receive(self, kind: str, value: Any) -> None:
        self._deadline = time.monotonic() + self._limit + _GRACE
        if kind == "step":
            self.outcome.step = value
        elif kind == "result":
            self.outcome.results.append(value)  # It stays pickled, since the host must run none of the job's code.
        else:
            self._end(**value)

    def _end(self, **fields: object) -> None:
        vars(self.outcome).update(fields)
        self.is_busy = False


def _line(frames: Iterable[tuple[str, int]]) -> str | None:
    line = user_line(frame for frame in frames if frame[0] != "<string>")  # That is the host's command line.
    return short(*line) if line else None


def _work(job: bytes, limit: float, stack: Path, preload: str, pipe: Connection) -> None:
    lifeline = threading.Thread(target=_exit_with_host)
    lifeline.start()
    _import(preload)  # Only a spawned child lacks them.
    with stack.open("wb") as stack_file:
        try:
            for item in _items(job):
                faulthandler.dump_traceback_later(limit, file=stack_file)
                pipe.send(("step", item) if isinstance(item, str) else ("result", pickling.dumps(item)))
            pipe.send(("end", {}))
        except BaseException as error:
            pipe.send(("end", _describe(error)))
        lifeline.join()


def _items(job: bytes) -> Iterator[object]:
    yield "start-up"  # This starts the clock, since loading the job may import the user's modules.
    yield from pickle.loads(job)()


def _describe(error: BaseException) -> dict[str, object]:
    frames = traceback.extract_tb(error.__traceback__)
    line = _line((frame.filename, frame.lineno or 0) for frame in reversed(frames))
    where = f" at {line}" if line else ""
    detail = " ".join(f"{type(error).__name__}{where}: {error}".split())[:400]
    return {"failure": "error", "detail": detail, "line": line, "traceback": traceback.format_exc(-4)}


def _exit_with_host() -> None:
    host = multiprocessing.parent_process()
    assert host is not None
    host.join()
    os._exit(1)
