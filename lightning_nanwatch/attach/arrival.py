"""Waits for a process to import torch, and then sets the triggers. Importing it here would slow every Python."""

import atexit
import os
import sys
import time
from collections.abc import Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from lightning_nanwatch.attach.request import EXITING, Request

_LAST_WORD = 1.0  # The command waits this many seconds for `nanwatch run` to say that it has seen no training.


class _TorchFinder:
    """It finds what the other finders do. A program may look torch up several times before it imports it."""

    def __init__(self, request: Request) -> None:
        self._request = request

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = [each for each in sys.meta_path if each is not self and hasattr(each, "find_spec")]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is not None and spec.loader is not None:
            vars(spec.loader)["exec_module"] = partial(self._load, spec.loader)
        return spec

    def _load(self, loader: Any, module: ModuleType) -> None:
        del loader.exec_module
        loader.exec_module(module)
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            _set_triggers(self._request)


def _set_triggers(request: Request) -> None:
    request.note("torch")
    try:
        from lightning_nanwatch.attach.triggers import Triggers

        Triggers(request)
    except Exception as error:
        sys.stderr.write(f"NanWatch cannot watch this process ({type(error).__name__}: {error}).\n")


def wait_for_torch() -> None:
    if (request := Request.received()) is None:
        return
    request.note("python")
    atexit.register(_exit, request)
    if "torch" in sys.modules:
        _set_triggers(request)
    else:
        sys.meta_path.insert(0, _TorchFinder(request))


def _exit(request: Request) -> None:
    if hasattr(sys, "last_value"):  # Its traceback says why nothing was trained.
        request.note("done")
    if os.getpid() == request.pid:
        request.note(EXITING)
        deadline = time.monotonic() + _LAST_WORD
        while os.path.exists(request.notes) and time.monotonic() < deadline:
            time.sleep(0.01)
