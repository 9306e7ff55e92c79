"""Sees a signal whose Python handler cannot run, because the main thread is waiting in C++ for the device or a peer."""

import os
import signal
import socket
import threading
from contextlib import suppress

_open: list["ArrivedSignals"] = []


class ArrivedSignals:
    """It uses the interpreter's one wake-up descriptor, unless other code, such as asyncio, already has that."""

    def __enter__(self) -> "ArrivedSignals":
        self._reader, self._writer = socket.socketpair()
        self._numbers: set[int] = set()
        for end in (self._reader, self._writer):
            end.setblocking(False)
        if threading.current_thread() is threading.main_thread():
            before = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
            if before == -1:
                _open.append(self)
            else:
                signal.set_wakeup_fd(before)
        return self

    def has_arrived(self, number: int) -> bool:
        """Whether a signal that has a Python handler has come. Any thread may ask."""
        with suppress(OSError):
            self._numbers.update(self._reader.recv(1 << 16))
        return number in self._numbers

    def __exit__(self, *_: object) -> None:
        if self in _open:
            _open.remove(self)
            if (current := signal.set_wakeup_fd(-1)) != self._writer.fileno():
                signal.set_wakeup_fd(current)
        self._reader.close()
        self._writer.close()


def _leave_in_child() -> None:
    """The signals of a forked child, such as a loader's worker, are not this rank's."""
    for each in list(_open):
        each.__exit__()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_in_child)
