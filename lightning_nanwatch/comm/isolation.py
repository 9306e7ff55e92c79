"""Runs jobs in parallel, each in its own child process, so that a hang or crash in one does not affect the others.

A job is a generator. It yields a string to name the step that it begins, and anything else as a result. The time
limit is for each step, and the results before a failure are kept.
"""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from lightning_nanwatch.utils.processes import how_it_died

Job = Callable[[], Iterator[object]]

_SPAWN_SECONDS = 120.0  # A spawned child gets this many more seconds, because it must import torch.


@dataclass
class Outcome:
    results: list[Any] = field(default_factory=list)
    step: str = "start-up"
    failure: str | None = None  # A failure is "hang", "crash" or "error".
    detail: str = ""


def run_isolated(jobs: dict[int, Job], limit: float) -> dict[int, Outcome]:
    forks = sys.platform == "linux" and not torch.cuda.is_initialized()
    context: Any = multiprocessing.get_context("fork" if forks else "spawn")
    outcomes = {key: Outcome() for key in jobs}
    children, pipes, deadlines = {}, {}, {}
    try:
        for key, job in jobs.items():
            pipes[key], writer = context.Pipe(duplex=False)
            child = context.Process(target=_child, args=(job, writer, os.getpid()))
            child.start()
            writer.close()
            children[key], deadlines[key] = child, time.monotonic() + limit + (0 if forks else _SPAWN_SECONDS)
        while deadlines:
            wait([pipes[key] for key in deadlines], 0.1)
            for key in list(deadlines):
                if pipes[key].poll():
                    deadlines[key] = time.monotonic() + limit
                    if not _receive(pipes[key], children[key], outcomes[key]):
                        del deadlines[key]
                elif time.monotonic() > deadlines[key]:
                    outcomes[key].failure, outcomes[key].detail = "hang", f"no answer within {limit:g} s"
                    del deadlines[key]
    finally:
        for child in children.values():
            child.kill()
        for key, child in children.items():
            child.join(2)  # The wait is limited because a child that is stuck in a driver cannot be killed.
            pipes[key].close()
    return outcomes


def _receive(pipe: Connection, child: BaseProcess, outcome: Outcome) -> bool:
    """Take one message, and return whether more may follow."""
    try:
        kind, value = pipe.recv()
    except (EOFError, OSError):
        child.join(2)
        outcome.failure, outcome.detail = "crash", f"the process died {how_it_died(child.exitcode or 0)}"
        return False
    if kind == "error":
        outcome.failure, outcome.detail = "error", value
    elif isinstance(value, str):
        outcome.step = value
    elif kind == "item":
        outcome.results.append(value)
    return kind == "item"


def _child(job: Job, pipe: Connection, parent: int) -> None:
    os.dup2(2, 1)  # Libraries log to standard output, which must hold only the report.
    sys.stdout = sys.stderr
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    try:
        for item in job():
            pipe.send(("item", item))
        pipe.send(("end", None))
    except Exception as error:
        pipe.send(("error", " ".join(f"{type(error).__name__}: {error}".split())[:400]))
    os._exit(0)


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
