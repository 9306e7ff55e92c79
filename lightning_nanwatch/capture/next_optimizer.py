"""Guesses which optimizer a backward pass is for, before any of them has been stepped.

The guess only selects the curves and the usual loss, which are separate for each optimizer, as a GAN needs.
"""

import sys
from types import FrameType
from weakref import WeakValueDictionary

from torch.optim import Optimizer

from lightning_nanwatch.capture.weights import parameters_of


class NextOptimizer:
    """Expects the optimizer that was stepped the last time that the same line made a backward pass."""

    def __init__(self) -> None:
        self._followed: WeakValueDictionary[object, Optimizer] = WeakValueDictionary()
        self._pending: set[object] = set()  # These are the keys of the backward passes since the last update.

    def guess(self, optimizers: list[Optimizer], updates_so_far: int) -> Optimizer:
        learning = [each for each in optimizers if any(p.requires_grad for p in parameters_of(each))] or optimizers
        key = (_calling_line(), updates_so_far, *map(id, learning))
        self._pending.add(key)
        if (known := self._followed.get(key)) is not None:
            return known
        reached = [each for each in learning if any(p.grad is not None for p in parameters_of(each))] or learning
        return reached[min(updates_so_far, len(reached) - 1)]

    def stepped(self, optimizer: Optimizer) -> None:
        while self._pending:
            self._followed[self._pending.pop()] = optimizer


def _calling_line() -> tuple[str, int] | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "manual_backward":
        frame = frame.f_back
    caller = frame.f_back if frame else None
    return (caller.f_code.co_filename, caller.f_lineno) if caller else None
