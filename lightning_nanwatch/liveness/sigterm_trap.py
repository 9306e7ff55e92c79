"""Holds back a SIGTERM that comes while the job is stalled, so that the hang can be reported first.

A Python handler cannot do that. Only the main thread may set one, it does not run while that thread waits in C++, and
other code would see it. So the trap makes a function of the C library the handler, whose effect any thread can see. The
signal is later sent again, to whatever would have had it.

- In place of a Python handler that is ``sigignore``, which sets the signal to be ignored.
- If the signal would end the process it is ``alarm``, which starts a timer of 15 seconds, the signal's number. That
  ends the process even if its main thread holds the GIL by then, so that no other thread can pass the signal on. The
  kernel removes this handler as it calls it, which shows that the signal has come. That is done only on Linux.
"""

import ctypes
import os
import signal
import sys
import threading
from functools import cache

_SA_RESETHAND = 0x80000000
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
def _address(function: str) -> int:
    return ctypes.cast(getattr(ctypes.CDLL(None), function), ctypes.c_void_p).value or 0


class _Action(ctypes.Structure):
    """Linux's ``struct sigaction``."""

    _fields_ = (
        ("handler", ctypes.c_size_t),
        ("mask", ctypes.c_char * 128),
        ("flags", ctypes.c_uint),
        ("restorer", ctypes.c_size_t),
    )


def _set_handler_for_one_signal(address: int) -> None:
    ctypes.CDLL(None).sigaction(signal.SIGTERM, ctypes.byref(_Action(address, flags=_SA_RESETHAND)), None)


def _kernel_has_removed_handler() -> bool:
    """The kernel leaves the flags as they were. A program that sets the default handler replaces them."""
    ctypes.CDLL(None).sigaction(signal.SIGTERM, None, ctypes.byref(action := _Action()))
    return action.handler == signal.SIG_DFL and bool(action.flags & _SA_RESETHAND)


def _is_alarm_free() -> bool:
    return signal.getsignal(signal.SIGALRM) is signal.SIG_DFL and not any(signal.getitimer(signal.ITIMER_REAL))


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
            if _is_set:
                return
            self._earlier = _handler()
            if self._ends_process and sys.platform == "linux" and _is_alarm_free():
                _set_handler_for_one_signal(_address("alarm"))
                _is_set.append(self)
            elif not self._ends_process and callable(signal.getsignal(signal.SIGTERM)):
                _set_handler(_address("sigignore"))
                _is_set.append(self)

    @property
    def _ends_process(self) -> bool:
        return self._earlier == signal.SIG_DFL

    @property
    def has_caught(self) -> bool:
        with _lock:
            if self not in _is_set:
                return False
            if self._ends_process:
                return _kernel_has_removed_handler()
            return _handler() == signal.SIG_IGN and signal.getsignal(signal.SIGTERM) is not signal.SIG_IGN

    def release(self) -> None:
        """Put back the earlier handler, unless the program has set another, and send the signal if one has come."""
        with _lock:
            if self not in _is_set:
                return
            has_caught = self.has_caught
            if has_caught or _handler() in (_address("alarm"), _address("sigignore")):
                has_caught |= _set_handler(self._earlier) in (signal.SIG_DFL, signal.SIG_IGN)  # It may just have come.
            if has_caught and self._ends_process:
                signal.alarm(0)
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
