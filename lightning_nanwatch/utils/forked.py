"""Runs a function in a copy of this process, so that nothing which it does in memory reaches the original."""

import os
import pickle
import signal
import stat
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

import torch

T = TypeVar("T")


class Forked(Generic[T]):
    """The child gets its own position in each open file, and none of the sockets or pipes. This needs Linux."""

    def __init__(self, function: Callable[[], T], seconds: int) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns of a fork beside threads, and the alarm covers that risk.
            self._pid = os.fork()
        if self._pid == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(seconds)
                _detach_files(keep=self._file.fileno())
                torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
                os.write(self._file.fileno(), pickle.dumps(function()))
            finally:
                os._exit(0)

    def is_done(self) -> bool:
        try:
            self._pid = self._pid if self._pid and not os.waitpid(self._pid, os.WNOHANG)[0] else 0
        except ChildProcessError:
            self._pid = 0
        return not self._pid

    def result(self, seconds: float) -> T | None:
        """Wait this long at most, and return None if the function has failed or has not finished."""
        deadline = time.monotonic() + seconds
        while not self.is_done() and time.monotonic() < deadline:
            time.sleep(0.005)
        self._file.seek(0)
        return pickle.loads(data) if self.is_done() and (data := self._file.read()) else None

    def close(self) -> None:
        if not self.is_done():
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
        self._file.close()


def _detach_files(keep: int) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {keep, nothing}:
        with suppress(OSError):
            is_file, own = stat.S_ISREG(os.fstat(descriptor).st_mode), nothing
            with suppress(OSError):
                if is_file:
                    own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                    os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, descriptor)
            if own != nothing:
                os.close(own)
