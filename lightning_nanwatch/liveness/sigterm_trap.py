"""Holds back a SIGTERM that comes while the job is stalled, so that the hang can be reported first.

A Python handler cannot do that. Only the main thread may set one, it does not run while that thread waits in C++, and
other code would see it. So the trap makes the C library's ``sigignore`` the handler. When the signal comes, that sets
it to be ignored, which any thread can see. The signal is later sent again, to whatever would have had it.
"""

import ctypes
import os
import signal
import threading
from functools import cache

_lock = threading.RLock()
_is_set: list["SigtermTrap"] = []  # A process has only one handler.


def _handler() -> int:
    """The address of the function that the kernel calls, which Python's ``getsignal`` does not know."""
    get = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    return get(signal.SIGTERM)


def _set_handler(address: int) -> int:
    """Return the handler that this replaces."""
    set_ = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t)(("PyOS_setsig", ctypes.pythonapi))
    return set_(signal.SIGTERM, address)


@cache
def _sigignore() -> int:
    return ctypes.cast(ctypes.CDLL(None).sigignore, ctypes.c_void_p).value or 0


class SigtermTrap:
    """Any thread may call it."""

    def __init__(self) -> None:
        self._earlier = 0

    def set(self) -> None:
        """Do nothing if the signal is ignored, or has a handler that Python does not know of."""
        with _lock:
            if self in _is_set:
                # A main thread that is stuck on a mount takes no signal. This lets the calling thread take it.
                signal.pthread_sigmask(signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]))
            elif not _is_set and (callable(signal.getsignal(signal.SIGTERM)) or _handler() == signal.SIG_DFL):
                self._earlier = _handler()
                _set_handler(_sigignore())
                _is_set.append(self)

    @property
    def has_caught(self) -> bool:
        with _lock:
            is_ignored_by_program = signal.getsignal(signal.SIGTERM) is signal.SIG_IGN
            return self in _is_set and _handler() == signal.SIG_IGN and not is_ignored_by_program

    def release(self) -> None:
        """Put back the earlier handler, unless the program has set another, and send the signal if one has come."""
        with _lock:
            if self not in _is_set:
                return
            is_in_place = _handler() == _sigignore() or self.has_caught
            has_caught = is_in_place and _set_handler(self._earlier) == signal.SIG_IGN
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
