"""Telling which optimizer a backward pass is for, before any of them has been stepped.

Each optimizer has its own curves and its own usual loss, as the two of a GAN do. The answer affects nothing else.
"""

import sys
from typing import Any
from weakref import WeakValueDictionary

from lightning_nanwatch.capture.weights import parameters_of


class NextOptimizer:
    """Expects the optimizer that was stepped the last time that the same line made a backward pass."""

    def __init__(self) -> None:
        self._followed: WeakValueDictionary[Any, Any] = WeakValueDictionary()
        self._pending: set[Any] = set()  # the backward passes since the last update

    def guess(self, optimizers: list[Any], updates_so_far: int) -> Any:
        learning = [each for each in optimizers if any(p.requires_grad for p in parameters_of(each))] or optimizers
        key = (_calling_line(), updates_so_far, *map(id, learning))
        self._pending.add(key)
        if (known := self._followed.get(key)) is not None:
            return known
        reached = [each for each in learning if any(p.grad is not None for p in parameters_of(each))] or learning
        return reached[min(updates_so_far, len(reached) - 1)]

    def stepped(self, optimizer: Any) -> None:
        while self._pending:
            self._followed[self._pending.pop()] = optimizer


def _calling_line() -> tuple[str, int] | None:
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "manual_backward":
        frame = frame.f_back
    caller = frame and frame.f_back
    return caller and (caller.f_code.co_filename, caller.f_lineno)
