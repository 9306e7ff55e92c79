"""Gets the stack of a rank that holds the GIL, whose heartbeat is silent too.

``faulthandler`` needs no GIL. Its one timer may be the user's, so it answers a signal instead. A peer on the same host
sends that signal and reads the answer through ``/proc``. The signal is one that a process ignores by default, and it
goes to the heartbeat's thread, so that it interrupts no system call of the training thread.
"""

import faulthandler
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from lightning_nanwatch.comm.rank_group import Member, RankGroup
from lightning_nanwatch.comm.waiting import Stack
from lightning_nanwatch.utils.patches import Patches

_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
_DUMP_SECONDS = 0.2
_descriptors: list[int] = []


def offer_stack(group: RankGroup, patches: Patches) -> None:
    """Let the ranks on this host ask for this rank's stack. Call this on the training thread."""
    file = patches.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    _dump_on_signal(file.fileno(), patches)
    offer = file.fileno(), threading.get_ident(), group.heartbeat.native_id

    def put_once_connected() -> None:
        if not (group.is_cut_off or group.heartbeat.over):
            group.heartbeat.tasks.remove(put_once_connected)
            with suppress(RuntimeError):
                group.heartbeat.channel.put(f"dump/{group.rank}", offer)

    if group.is_cut_off:
        group.heartbeat.tasks.append(put_once_connected)
    else:
        group.channel.put(f"dump/{group.rank}", offer)


def _dump_on_signal(descriptor: int, patches: Patches) -> None:
    """A process has only one such handler, so the earlier one is put back afterwards."""

    def undo() -> None:
        _descriptors.remove(descriptor)
        faulthandler.unregister(signal.SIGURG)
        if _descriptors:
            faulthandler.register(signal.SIGURG, _descriptors[-1], chain=True)

    faulthandler.register(signal.SIGURG, descriptor, chain=True)
    _descriptors.append(descriptor)
    patches.callback(undo)


def ask_for_stack(group: RankGroup, peer: Member) -> Stack:
    """Return the stack of a peer's training thread, or an empty one if it cannot be had."""
    with suppress(OSError, RuntimeError, psutil.Error):
        offer = group.heartbeat.channel.peek(f"dump/{peer.rank}")
        # A stopped process would get the signal as all its threads go on, and reading their frames can then crash it.
        if offer is not None and peer in group.local_peers and psutil.Process(peer.pid).status() not in _STOPPED:
            descriptor, training_thread, heartbeat = offer
            file = Path(f"/proc/{peer.pid}/fd/{descriptor}")
            earlier = file.stat().st_size
            os.kill(heartbeat, signal.SIGURG)
            time.sleep(_DUMP_SECONDS)
            dump = file.read_bytes()[earlier:].decode(errors="replace")
            frames = _FRAME.findall(dump.partition(f"{training_thread:016x}")[2].partition("\n\n")[0])
            return tuple((name, int(line), function) for name, line, function in frames)
    return ()


class Sentry:
    """A small process that enforces ``hang_timeout`` for a rank that has no peer on its host."""

    def __init__(self, group: RankGroup, seconds: float, patches: Patches) -> None:
        _dump_on_signal(2, patches)
        receiver = group.heartbeat.native_id if sys.platform == "linux" else os.getpid()
        command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("sentry.py")), str(seconds), str(receiver)]
        self._process = patches.enter_context(subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE))
        patches.callback(self._process.kill)

    def beat(self) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.write(b".")
