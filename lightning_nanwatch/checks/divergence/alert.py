"""Says when the layers deserve a closer look: the loss or the gradient norm begins to climb, or the ranks to part.

It reports nothing, and so may be wrong far more often than the judges.
"""

import math

from lightning_nanwatch.checks.divergence.levels import TINY
from lightning_nanwatch.checks.divergence.outliers import COLUMNS
from lightning_nanwatch.records.table import Table

_SMOOTHING = 0.04
_LEAST = math.log(1.3)
_DEVIATIONS = 3.0  # This is a multiple of the mean absolute deviation.


class Alert:
    """Follows four logarithms: the highest rank's loss and norm, and their ratios to the lowest rank's."""

    def __init__(self) -> None:
        self._steps = 0
        self._means = [0.0] * 4
        self._deviations = [0.0] * 4
        self._excesses = [0.0] * 4  # These are the last step's, as multiples of their limits.

    def judge(self, table: Table) -> bool:
        """Return whether a quantity has passed its limit for the second step in a row, or is far beyond it."""
        if not table.finite(*COLUMNS):
            return False
        values = []
        for name in COLUMNS:
            high = math.log(abs(table.high(name)) + TINY)
            values += [high, abs(high - math.log(abs(table.low(name)) + TINY))]
        self._steps += 1
        weight = max(_SMOOTHING, 1 / self._steps)
        is_raised = False
        for index, value in enumerate(values):
            gap = value - self._means[index]
            if self._steps > 1:
                limit = max(_LEAST, _DEVIATIONS * self._deviations[index])
                excess = gap / limit
                is_raised |= excess > 2 or min(excess, self._excesses[index]) > 1
                self._excesses[index] = excess
                self._deviations[index] += (min(abs(gap), limit) - self._deviations[index]) * weight
            self._means[index] += gap * weight
        return is_raised
