"""Whether the loss or the gradient norm is exploding on all ranks, judged from the per-step table.

A value is a spike when it is many times its recent level, far beyond its usual swings, and well above where the run
began. The level follows slowly, so that a climb over several steps leaves it behind. The last condition keeps warm
restarts and hard batches late in training quiet: they only go back toward the untrained model's numbers.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_nanwatch.checks.divergence import COLUMNS, LOSS, NAMES, readings
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.table import Table

_TINY = 1e-12
_PACE = 0.03  # the weight of a new step in the level
_OPENING = 3  # steps that give the starting level
_YOUNG = 20  # steps before the swings are known
_SIGMAS = 6.0


@dataclass
class _Level:
    """One quantity's past, in logarithms."""

    over_level: float
    over_start: float
    harmless: float  # a size that is no explosion, for when the past says little
    steps: int = 0
    mean: float = 0.0
    start: float = 0.0
    variance: float = 0.0
    previous: float = 0.0
    signed: bool = False
    resumed: bool = False  # so the starting level is not that of an untrained model

    def limit(self) -> float:
        if not self.steps:
            return math.inf
        level, swing = math.exp(self.mean), math.sqrt(self.variance)
        above_start = math.exp(self.start) * self.over_start
        above_level = level * self.over_level * (3 if self.signed else 1)
        # No swing excuses a value far beyond the untrained model's.
        above_swings = min(level * math.exp(_SIGMAS * swing), 10 * above_start)
        doubtful = self.signed or self.resumed or self.steps < _YOUNG or swing > 0.7
        return max(above_start, above_level, above_swings, self.harmless * doubtful)

    def learn(self, size: float, spike: bool) -> None:
        value = math.log(size + _TINY)
        if self.steps and not spike:
            change = min((value - self.previous) ** 2 / 2, 9.0)
            self.variance += (change - self.variance) * max(_PACE, 1 / (self.steps + _OPENING))
        self.steps += 1
        self.previous = value
        if self.steps <= _OPENING:
            self.start = self.mean = self.mean + (value - self.mean) / self.steps
        else:
            self.mean += max(value - self.mean, -3.0) * _PACE  # an exact zero must not drag the level down


class Spikes:
    """The judge for one optimizer.

    Args:
        adapt: Let the level follow a spike that lasts. False where such steps are undone.
        resumed: The run goes on from an earlier one, whose levels are not known.
    """

    def __init__(self, adapt: bool = True, resumed: bool = False) -> None:
        self._adapt = adapt
        self._levels = (_Level(8.0, 3.0, 5.0, resumed=resumed), _Level(30.0, 10.0, 50.0, resumed=resumed))
        self._batch_size = 0.0

    def judge(self, table: Table) -> Incident | None:
        world, ordered, slack = table.world_size, _ordered_sizes(table), self._slack(table)
        self._levels[LOSS].signed |= -math.inf < table.low("loss") < 0 and table["loss"].item(0) < 0
        found, typical = None, []
        for quantity, level in enumerate(self._levels):
            # Three quarters of the ranks stand for all, since among hundreds one always has an easy batch.
            low, middle = float(ordered[quantity][(world - 1) // 4]), float(ordered[quantity][world // 2])
            if math.isnan(middle):
                continue
            if found is None and low > level.limit() * slack:
                found = _incident(quantity, low, math.exp(level.mean), world)
            if middle or level.steps:  # a term that is still switched off gives no level
                typical.append((level, middle))
        if slack == 1 and (found is None or self._adapt):
            for level, middle in typical:
                level.learn(middle, found is not None)
        return found

    def _slack(self, table: Table) -> float:
        """One hard sample weighs that much more in a short last batch."""
        size = table.high("batch_size")
        if table.high("last") and 0 < size < self._batch_size:
            return self._batch_size / size
        self._batch_size = size
        return 1.0


def _ordered_sizes(table: Table) -> Any:
    """For each quantity, the ranks' magnitudes in rising order, with NaN last. For few ranks, lists are quicker."""
    if table.world_size <= 32 and table.finite(*COLUMNS):
        return [sorted(map(abs, table[name].tolist())) for name in COLUMNS]
    return np.sort(np.abs(readings(table)))


def _incident(quantity: int, size: float, level: float, world: int) -> Incident:
    return Incident(
        "loss_spike",
        f"Exploding {NAMES[quantity]}",
        list(range(world)),
        details={
            "Found": f"{NAMES[quantity]} has reached a size of {size:.4g}, against about {level:.3g} before",
            "Next": "lower the learning rate or warm it up, above all if it was scaled with the number of devices; "
            "clip gradients; if the spike passes by itself, look at this step's batches",
        },
    )
