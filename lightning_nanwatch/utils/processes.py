"""Finding and ending the processes of a run."""

import atexit
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import psutil


def is_running(pid: int) -> bool:
    """Whether a process on this host is alive. A zombie process does not count as alive."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def pid_namespace() -> str:
    """Containers can share a host name but not their process ids, and this tells them apart."""
    return os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""


def spare_descriptors() -> float:
    """How many more files and sockets this process may open."""
    if sys.platform == "win32":
        return math.inf
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit - psutil.Process().num_fds()


def how_it_died(code: int) -> str:
    """Describe a process's exit code for a message.

    >>> how_it_died(3)
    'with exit code 3'
    """
    return f"from signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"with exit code {code}"


def pause_at_exit() -> None:
    """Pause for a tenth of a second when this process exits.

    After a collective has returned, gloo's thread needs the GIL to let go of the tensors. If the interpreter has begun
    to shut down by then, torch aborts, and a good run ends in SIGABRT. The process group is left alone, since the
    user's own exit handlers may need it.
    """
    atexit.unregister(_release_gil)
    atexit.register(_release_gil)


def _release_gil() -> None:
    for _ in range(20):  # One long sleep could elapse entirely while the process is throttled.
        time.sleep(0.005)


def end_process(others: Iterable[int] = ()) -> NoReturn:
    """Exit with code 1 from any thread. First kill ``others``, their descendants and this process's descendants.

    The descendants are the loader's workers and any ranks that this process has launched.
    """
    processes: list[psutil.Process] = []
    for pid in (os.getpid(), *others):
        with suppress(psutil.Error):
            root = psutil.Process(pid)
            processes += [root, *root.children(recursive=True)]
    for process in (each for each in processes if each.pid != os.getpid()):
        with suppress(psutil.Error):
            process.kill()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(1)


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Delay the Python handlers of the signals that job schedulers send until the block ends."""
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
