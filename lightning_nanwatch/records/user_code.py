"""Tells the user's code apart from the libraries that it calls."""

import linecache
import os
import sys
import sysconfig
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from traceback import walk_stack
from types import FrameType

from lightning_nanwatch.records.redaction import redact

_PACKAGE = Path(__file__).parents[1]
_FRAMEWORKS = {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "torchmetrics"}
OWN, LIBRARY, FRAMEWORK = range(3)


@lru_cache(maxsize=4096)
def distance(file: str) -> int:
    """Return ``OWN`` for the user's file, ``LIBRARY`` for an installed one, or ``FRAMEWORK`` for one never blamed."""
    path = Path(file)
    if path.is_relative_to(_PACKAGE):
        return OWN if path.is_relative_to(_PACKAGE / "demo") else FRAMEWORK
    for folder in ("site-packages", "dist-packages"):
        if folder in path.parts[:-1]:
            return FRAMEWORK if path.parts[path.parts.index(folder) + 1] in _FRAMEWORKS else LIBRARY
    generated = file.startswith(("<frozen", "<eval_with_key"))
    return FRAMEWORK if generated or path.is_relative_to(sysconfig.get_path("stdlib")) else OWN


def user_line(stack: Iterable[tuple[str, int]]) -> tuple[str, int] | None:
    """Return the first ``(file, line)`` in the user's code, or else in a library. Give the innermost frame first."""
    nearest = min(stack, key=lambda frame: distance(frame[0]), default=None)
    return nearest if nearest is not None and distance(nearest[0]) < FRAMEWORK else None


def calling_line() -> tuple[str, int] | None:
    """The ``user_line`` of the current stack."""
    if (frame := own_frame()) is not None:
        return frame.f_code.co_filename, frame.f_lineno
    return user_line((frame.f_code.co_filename, line) for frame, line in walk_stack(sys._getframe(1)))


def own_frame() -> FrameType | None:
    """The innermost frame of the current stack that is in the user's own code."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and distance(frame.f_code.co_filename) != OWN:
        frame = frame.f_back
    return frame


def code_at(file: str, line: int) -> str:
    return redact(linecache.getline(file, line).strip())[:200]


def short(file: str, line: int) -> str:
    return f"{os.path.basename(file)}:{line}"
