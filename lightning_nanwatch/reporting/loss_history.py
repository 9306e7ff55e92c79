"""Every rank's loss over a whole run, in bounded memory, for the heat map."""

from bisect import bisect_right
from collections.abc import Callable

import numpy as np

_MOST_COLUMNS = 256
_AT_ONCE = 32  # Steps are added in groups of this size, which is much cheaper than adding each alone.


class LossHistory:
    """Each column is the mean of some steps. When there are too many, neighbours are merged."""

    def __init__(self) -> None:
        self._sums: list[np.ndarray] = []
        self._steps: list[int] = []  # The first step of each column.
        self._width = 1
        self._filled = 1
        self._began: list[tuple[int, int]] = []
        self._waiting: list[tuple[int, np.ndarray]] = []

    def add(self, step: int, losses: np.ndarray) -> None:
        self._waiting.append((step, losses))
        if len(self._waiting) == _AT_ONCE:
            self._catch_up()

    def _catch_up(self) -> None:
        waiting = self._waiting
        self._waiting = []
        with np.errstate(invalid="ignore"):
            for step, losses in waiting:
                self._take(step, losses)

    def _take(self, step: int, losses: np.ndarray) -> None:
        if self._filled < self._width:
            self._sums[-1] = self._sums[-1] + losses
            self._filled += 1
            return
        if len(self._sums) == _MOST_COLUMNS:
            self._sums = [a + b for a, b in zip(self._sums[::2], self._sums[1::2], strict=True)]
            self._steps = self._steps[::2]
            self._width = 2 * self._width
        self._sums.append(losses.astype(float))
        self._steps.append(step)
        self._filled = 1

    def mark(self, ranks: list[int], step: int) -> None:
        """Record that an incident began on these ranks at this step."""
        self._began += [(rank, step) for rank in ranks]

    def painter(self) -> Callable[[], tuple[int, bytes]] | None:
        """Return a function that gives the last step and a PNG of the history so far. Any thread may call it."""
        self._catch_up()
        sums = list(self._sums)
        steps = list(self._steps)
        began = list(self._began)
        counts = [self._width] * (len(sums) - 1) + [self._filled]

        def paint() -> tuple[int, bytes]:
            from lightning_nanwatch.reporting.heat_map import departure, draw  # Pillow is slow to import

            marks = [(rank, steps[max(0, bisect_right(steps, step) - 1)]) for rank, step in began]
            title = "Training loss: how far each rank is from the others"
            return steps[-1], draw(departure(np.array(sums).T / counts), steps, title, began=marks)

        return paint if sums else None
