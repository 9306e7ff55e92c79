"""Finding and ending the processes of a run."""

import atexit
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn


def is_running(pid: int) -> bool | None:
    """Whether a process on this host is alive and no zombie; None where the system does not say."""
    if not Path("/proc/self/stat").exists():
        return None
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (OSError, IndexError):
        return False


def how_it_died(code: int) -> str:
    """
    >>> how_it_died(3)
    'with exit code 3'
    """
    return f"from signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"with exit code {code}"


def exit_gently() -> None:
    """Pause for a tenth of a second when this process exits.

    After a collective has returned, gloo's thread needs the GIL to let go of the tensors. If the interpreter has begun
    to shut down by then, torch aborts, and a good run ends in SIGABRT. The process group is left alone, since the
    user's own exit handlers may need it.
    """
    atexit.unregister(_give_way)
    atexit.register(_give_way)


def _give_way() -> None:
    for _ in range(20):  # a single sleep could pass whole while the process is throttled
        time.sleep(0.005)


def _descendants(pid: int) -> list[int]:
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in map(int, listing.read_text().split()):
                found += [child, *_descendants(child)]
    return found


def end_process(trainer: Any, others: Sequence[int] = ()) -> NoReturn:
    """Exit with code 1 from any thread, taking along this rank's loader workers and the ranks that it launched."""
    launched = [process.pid for process in getattr(trainer.strategy.launcher, "procs", [])]
    launched = launched if hasattr(trainer.strategy.launcher, "_call_children_scripts") else []
    workers = [process.pid for process in multiprocessing.active_children() if process.pid]
    roots = [os.getpid(), *filter(is_running, others)]
    for pid in {*roots, *(pid for root in roots for pid in _descendants(root)), *launched, *workers} - {os.getpid()}:
        with suppress(OSError):
            os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(1)


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Hold back the Python handlers of the signals that schedulers send, and run them on leaving."""
    names = ("SIGUSR1", "SIGUSR2", "SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    handlers = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}
    received: list[int] = []
    for number in handlers:
        signal.signal(number, lambda number, _: received.append(number))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in received:
            signal.raise_signal(number)
