"""Turns this process into the user's command, so that its signals, terminal and exit status need no passing on.

A small process stays behind until the command has begun to train. If it never does, that one says so.
"""

import os
import shutil
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from lightning_nanwatch.attach.request import EXITING, STAGES, VARIABLE, Request

_BOOT = Path(__file__).with_name("boot")
_REASONS = {
    None: "No Python process of this command has loaded it. That needs PYTHONPATH to stay as it was set, so python -I "
    "or -E, a container, ssh, sudo or sbatch in between leaves it out. Put `nanwatch run --` just before python or "
    "torchrun",
    "python": "No process of this command that has loaded it has imported torch. One that is started with a PYTHONPATH "
    "of its own does not load it",
    "torch": "No process of this command that has loaded it has built a torch optimizer",
    "optimizer": "This command has built an optimizer, but has trained nothing with it",
}


def attaching_environment() -> dict[str, str]:
    """This process's variables, with which every Python loads ``arrival`` as it starts."""
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(_BOOT), *filter(None, [os.environ.get("PYTHONPATH")])])}


def become(command: list[str], options: dict[str, Any]) -> NoReturn:
    """Raises ``OSError`` if the command cannot be started."""
    request = Request(options, os.getcwd(), tempfile.mkdtemp(prefix="nanwatch-"), os.uname().nodename, os.getpid())
    sys.stdout.flush()
    _leave_witness(request)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, attaching_environment() | {VARIABLE: request.encode()})
    except OSError:
        request.note("done")
        raise


def _leave_witness(request: Request) -> None:
    """It is forked twice, so that it is no child of the command."""
    command = psutil.Process()
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            _witness(request, command)
    finally:
        os._exit(0)


def _witness(request: Request, command: psutil.Process) -> None:
    os.close(0)
    os.close(1)
    try:
        while True:
            is_over = not _is_running(command)
            notes = os.listdir(request.notes)
            if "done" in notes or request.remote_note.exists():
                return
            if is_over or EXITING in notes:
                reason = _REASONS[next((each for each in reversed(STAGES) if each in notes), None)]
                os.write(2, f"NanWatch warning: it attached to nothing, so no step was guarded. {reason}.\n".encode())
                return
            time.sleep(0.02)
    finally:
        request.remote_note.unlink(missing_ok=True)
        shutil.rmtree(request.notes, ignore_errors=True)


def _is_running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
