"""Holds back a SIGTERM that comes while the job is stalled, so that the hang can be reported first.

A Python handler cannot do that. It does not run while the main thread waits in C++, and other code would see it.
``faulthandler`` can be set from any thread, and its dump shows that the signal has come. The signal is then sent again,
to whatever would have had it.
"""

import ctypes
import faulthandler
import os
import signal
import tempfile
import threading
from typing import IO

_lock = threading.RLock()
_is_set: list["SigtermTrap"] = []  # A process has only one handler.


def _handler(number: int) -> int:
    """The address of the function that the kernel calls, which Python's ``getsignal`` does not know."""
    return ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))(number)


def _set_handler(number: int, address: int) -> None:
    ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t)(("PyOS_setsig", ctypes.pythonapi))(
        number, address
    )


class SigtermTrap:
    """Any thread may call it."""

    def __init__(self) -> None:
        self._dump: IO[bytes] | None = None
        self._own_handler = 0

    def set(self) -> None:
        """Do nothing if the signal is ignored, or has a handler in C such as the user's own ``faulthandler``."""
        with _lock:
            of_python = _handler(signal.SIGINT) if callable(signal.getsignal(signal.SIGINT)) else signal.SIG_DFL
            if _is_set or _handler(signal.SIGTERM) not in (signal.SIG_DFL, of_python):
                return
            dump = tempfile.TemporaryFile()  # noqa: SIM115
            dump.write(b".")  # A full disk raises here. It would otherwise swallow the signal.
            dump.flush()
            faulthandler.register(signal.SIGTERM, dump.fileno())
            self._dump = dump
            self._own_handler = _handler(signal.SIGTERM)
            _is_set.append(self)

    @property
    def has_caught(self) -> bool:
        with _lock:
            return self._dump is not None and os.fstat(self._dump.fileno()).st_size > 1

    def release(self) -> None:
        """Put back the earlier handler, and give it the signal if one has come."""
        with _lock:
            if self._dump is None:
                return
            current = _handler(signal.SIGTERM)
            faulthandler.unregister(signal.SIGTERM)
            if current != self._own_handler:  # The program has set a handler since.
                _set_handler(signal.SIGTERM, current)
            has_caught = self.has_caught
            self._dump.close()
            self._dump = None
            _is_set.clear()
        if has_caught:
            os.kill(os.getpid(), signal.SIGTERM)


def _release_for_fork() -> None:
    """A child must not inherit the trap, or ``terminate`` would not end it."""
    _lock.acquire()
    for trap in list(_is_set):
        trap.release()


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_release_for_fork, after_in_parent=lambda: _lock.release(), after_in_child=_after_fork_in_child
    )
