"""Waits for a process to import torch, and then sets the triggers. Importing it here would slow every Python."""

import atexit
import os
import sys
import time

from lightning_nanwatch.attach.request import EXITING, Request
from lightning_nanwatch.parity.probe.order import Order
from lightning_nanwatch.utils.imports import when_imported

_LAST_WORD = 1.0  # The command waits this many seconds for `nanwatch run` to say that it has seen no training.


def _set_triggers(request: Request) -> None:
    request.note("torch")
    try:
        from lightning_nanwatch.attach.triggers import Triggers

        Triggers(request)
    except Exception as error:
        sys.stderr.write(f"NanWatch cannot watch this process ({type(error).__name__}: {error}).\n")


def wait_for_torch() -> None:
    if (order := Order.received()) is not None:
        from lightning_nanwatch.parity.probe import start  # `nanwatch run` needs none of the sandbox.

        start.follow(order)
    if (request := Request.received()) is None:
        return
    request.note("python")
    atexit.register(_exit, request)
    when_imported("torch", lambda _: _set_triggers(request))


def _exit(request: Request) -> None:
    if hasattr(sys, "last_value"):  # Its traceback says why nothing was trained.
        request.note("done")
    if os.getpid() == request.pid:
        request.note(EXITING)
        deadline = time.monotonic() + _LAST_WORD
        while os.path.exists(request.notes) and time.monotonic() < deadline:
            time.sleep(0.01)
