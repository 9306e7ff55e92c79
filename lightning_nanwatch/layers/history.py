"""What one rank has measured of its layers in the recent steps of one optimizer."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

#: These are read at every step: the loss with the gradient norm, and the gradient norm of each block.
TOTALS = "totals"
GRADIENT = "gradient"
#: These are read now and then: the root mean square of each module's output, the largest magnitude in it if it is
#: float16, and the norm of each block's weights.
OUTPUT = "output"
PEAK = "peak"
WEIGHTS = "weights"

TOTAL_NAMES = ("train_loss", "grad_norm")
INPUT = ""  # Among the outputs, this names what the first module was given.
_KEPT = {TOTALS: 256, GRADIENT: 256, OUTPUT: 96, PEAK: 96, WEIGHTS: 96}


class Reading(NamedTuple):
    names: tuple[str, ...]
    values: np.ndarray


class Grid(NamedTuple):
    """``values[row, column]`` belongs to ``steps[row]`` and ``names[column]``. It is NaN where there is none."""

    steps: np.ndarray
    names: Sequence[str]
    values: np.ndarray

    def column(self, name: str) -> np.ndarray:
        return self.values[:, self.names.index(name)]


class History:
    def __init__(self, first_step: int = 0) -> None:
        self.first_step = first_step  # Training began at this step.
        # Each entry is a step and a reading, as one plain tuple. The garbage collector passes over those.
        self._readings: dict[str, deque[tuple[int, tuple[str, ...], np.ndarray]]] = {
            signal: deque(maxlen=kept) for signal, kept in _KEPT.items()
        }

    def add(self, signal: str, step: int, reading: Reading) -> None:
        """A later reading replaces those of its own step, and of any step that the run has gone back over."""
        readings = self._readings[signal]
        while readings and readings[-1][0] >= step:
            readings.pop()
        readings.append((step, *reading))

    def copy(self) -> "History":
        other = History(self.first_step)
        other._readings = {signal: each.copy() for signal, each in self._readings.items()}
        return other

    def latest(self, signal: str) -> tuple[int, Reading] | None:
        if not self._readings[signal]:
            return None
        step, names, values = self._readings[signal][-1]
        return step, Reading(names, values)

    def grid(self, signal: str, like: Grid | None = None) -> Grid:
        """All readings under the names of the latest, or else those at the steps and names of ``like``."""
        by_step = {step: Reading(names, values) for step, names, values in self._readings[signal]}
        steps = np.array(list(by_step), int) if like is None else like.steps
        names = like.names if like is not None else self._readings[signal][-1][1] if by_step else ()
        values = np.full((len(steps), len(names)), np.nan)
        for row, step in enumerate(steps.tolist()):
            if (reading := by_step.get(step)) is not None and reading.names == names:
                values[row] = reading.values
            elif reading is not None:
                own = dict(zip(reading.names, reading.values.tolist(), strict=True))
                values[row] = [own.get(name, np.nan) for name in names]
        return Grid(steps, names, values)

    def state(self) -> dict[str, Any]:
        """The latest outputs and weights as plain values, which are the past of a resumed run."""
        state: dict[str, Any] = {"first_step": self.first_step}
        for signal in (OUTPUT, WEIGHTS):
            grid = self.grid(signal)
            state[signal] = [list(grid.names), grid.steps[-2:].tolist(), grid.values[-2:].tolist()]
        return state

    @classmethod
    def restored(cls, state: dict[str, Any]) -> "History":
        history = cls(state["first_step"])
        for signal in (OUTPUT, WEIGHTS):
            names, steps, rows = state[signal]
            for step, row in zip(steps, rows, strict=True):
                history.add(signal, step, Reading(tuple(names), np.array(row)))
        return history
