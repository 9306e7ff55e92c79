"""Judges from the table whether the loss or the gradient norm is exploding on all ranks.

A value is a spike when it is many times its recent level, far beyond its usual swings, and well above the highest
level that the run has held. The level follows slowly, so that a climb over several steps leaves it behind. The last
condition keeps warm restarts and hard batches late in training quiet: they only go back toward the untrained model's
numbers.

Two kinds of high value are not spikes. One recurs, as with tasks that take turns or a heavy-tailed loss. The other
lasts without climbing, as when a loss term is switched on, and it becomes the new level after a few steps.
"""

import math
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lightning_nanwatch.checks.divergence.levels import TINY, levels
from lightning_nanwatch.checks.divergence.outliers import COLUMNS, LOSS, NAMES, readings
from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.table import Table

PATIENCE = 5  # After this many spikes in a row, a steady size becomes the new level.
# These are factors of growth a step. A size between them is watched until the skip limit.
_STEADY = 1.15
_CLIMBING = 1.35
_MOST_RISES = 3  # One more new level than this within 100 steps counts as a climb.
HOLD = 40  # A warning waits this many steps to see whether the size lasts or recurs.
EXPLOSION_REMEDY = (
    "lower the learning rate or warm it up, above all if it was scaled with the number of devices; clip gradients; "
    "if the spike passes by itself, look at this step's batches"
)


@dataclass(frozen=True)
class Spike:
    ranks: list[int]
    quantity: int
    size: float
    level: float
    is_extreme: bool = False  # It is so far above all earlier values that it cannot belong to a heavy tail.


class Spikes:
    """Finds the spikes of one optimizer.

    Args:
        resumed: The run goes on from an earlier one, whose levels are not known.
        limit: How many spikes in a row the caller can pass over. A steady size is accepted before there are more.
    """

    def __init__(self, resumed: bool = False, limit: int = 2 * PATIENCE) -> None:
        self._levels = levels(resumed)
        self._limit = limit
        self._batch_size = 0.0
        self.run_length = 0  # This counts the spikes in a row.
        self._latest: deque[dict[int, float]] = deque(maxlen=PATIENCE + 1)  # These are the latest spikes' sizes.
        self._weights: deque[float] = deque(maxlen=40)  # These are the weights' norms at recent steps with no spike.
        self._rises: deque[int] = deque(maxlen=_MOST_RISES)  # A new level was accepted at each of these steps.
        #: This is the quantity and the size of the first spike in the current series.
        self.first = LOSS, 0.0
        #: This is True if the latest step was a spike that cannot be a new level.
        self.exploding = False

    def state(self) -> dict[str, Any]:
        levels = [level.state() for level in self._levels]
        return {"levels": levels, "weights": list(self._weights), "rises": list(self._rises)}

    def restore(self, state: dict[str, Any]) -> None:
        for level, stored in zip(self._levels, state["levels"], strict=True):
            level.restore(stored)
        self._weights.extend(state["weights"])
        self._rises.extend(state["rises"])

    def judge(self, table: Table) -> Incident | None:
        world = table.world_size
        ordered = _ordered_sizes(table)
        slack = self._slack(table)
        self._levels[LOSS].signed |= -math.inf < table.low("loss") < 0 and table["loss"].item(0) < 0
        spike = None
        typical = {}
        for quantity, level in enumerate(self._levels):
            # Three quarters of the ranks stand for all, since among hundreds one always has an easy batch.
            low = float(ordered[quantity][(world - 1) // 4])
            middle = float(ordered[quantity][world // 2])
            if math.isnan(middle):
                continue
            if spike is None and level.is_spike(low / slack):
                spike = quantity, low
            if middle or level.steps:  # A term that is still switched off gives no level.
                typical[quantity] = middle
        weights = table.high("weights") if "weights" in table.columns else 0.0
        if spike is not None and self._is_new_level(spike, typical, weights):
            spike = None
        if spike is None:
            self.run_length = 0
            self.exploding = False
            self._weights.extend([weights] if weights else [])
        if slack == 1:
            for quantity, middle in typical.items():
                self._levels[quantity].learn(middle, spike is not None)
        return spike and _incident(*spike, math.exp(self._levels[spike[0]].mean), world)

    def first_spike(self, table: Table) -> Spike:
        """The spike of this table, which begins a series, as one of the rank where it is highest."""
        quantity = self.first[0]
        sizes = np.abs(readings(table)[quantity])
        rank = int(np.nanargmax(sizes))
        return Spike([rank], quantity, float(sizes[rank]), math.exp(self._levels[quantity].mean))

    def is_spike(self, quantity: int, size: float) -> bool:
        """Return whether this size would be a spike, given all that has been seen by now."""
        return self._levels[quantity].is_spike(size)

    def _is_new_level(self, spike: tuple[int, float], typical: dict[int, float], weights: float) -> bool:
        """Note one more spike in a row, and accept its size as the level if it has stopped climbing."""
        quantity, size = spike
        if not self.run_length:
            self.first = spike
            self._latest.clear()
        self.run_length += 1
        self._latest.append(typical)
        steps = self._levels[LOSS].steps
        at_limit = self.run_length > self._limit
        growth = _growth([each.get(quantity, size) for each in self._latest])
        # A change of task or of the loss leaves the weights as they were, and an explosion does not. Weights that
        # begin at zero grow quickly in any run, so a young run is given more room.
        earlier = list(self._weights)
        room = 2 if len(earlier) > 24 else 20
        weights_grew = weights > room * max(earlier[:-8] or earlier[:1], default=math.inf)
        in_stages = len(self._rises) == _MOST_RISES and steps - self._rises[0] < 100
        far_beyond = quantity == self.first[0] and size > 1000 * self.first[1]
        self.exploding = weights_grew or in_stages or far_beyond or (at_limit and growth >= _CLIMBING)
        is_steady = self.run_length > PATIENCE and growth < _STEADY
        if self.exploding or not (at_limit or is_steady):
            return False
        for each in typical:
            self._levels[each].adopt([sizes[each] for sizes in self._latest if each in sizes])
        self._rises.append(steps)
        return True

    def _slack(self, table: Table) -> float:
        """Return the factor by which a short last batch raises the limits, since each sample weighs more in it."""
        size = table.high("batch_size")
        if table.high("last") and 0 < size < self._batch_size:
            return self._batch_size / size
        self._batch_size = size
        return 1.0


class SpikeWarnings:
    """Judges the spikes of a run that only warns of spikes.

    Nothing has to be decided at once there, so the first spike is held back until the next steps have shown what it
    was. It becomes a note if its size turns out to last or to recur.
    """

    def __init__(self, resumed: bool = False) -> None:
        self.spikes = Spikes(resumed)
        self.held: Incident | None = None
        self._size = (LOSS, 0.0)
        self.age = 0  # The held spike has waited for this many steps, its own included.
        self._has_warned = False

    def judge(self, table: Table, step: int = 0, epoch: int = 0, batch_idx: int | None = None) -> Incident | None:
        spike = self.spikes.judge(table)
        if self._has_warned:
            return spike
        if spike is not None and self.held is None:
            self.held = replace(spike, step=step, epoch=epoch, batch_idx=batch_idx)
            self._size = self.spikes.first
            self.age = 0
        if self.held is None:
            return None
        self.age += 1
        has_passed = spike is None and self.age > HOLD
        return self.release() if self._is_explosion(self.held) or has_passed else None

    def _is_explosion(self, held: Incident | None) -> bool:
        return self.spikes.exploding or (held is not None and held.evidence.weights is not None)

    def release(self) -> Incident | None:
        """Return the spike that is held back, if any, as a warning or a note according to the steps since."""
        held = self.held
        self.held = None
        if held is None:
            return None
        if self._is_explosion(held) or self.spikes.is_spike(*self._size):
            self._has_warned = True
            return held
        evidence = Evidence(found=f"The {held.evidence.found}, and that size has lasted or come back without climbing")
        summary = f"The {NAMES[self._size[0]]} has a new level"
        return replace(held, summary=summary, severity="note", samples=[], module=None, onset=None, evidence=evidence)


def _growth(sizes: list[float]) -> float:
    """Return the factor by which these sizes grow at each step.

    >>> round(_growth([1, 2, 4]), 3), _growth([5])
    (2.0, inf)
    """
    if len(sizes) < 2:
        return math.inf
    return math.exp(np.polyfit(range(len(sizes)), np.log(np.array(sizes) + TINY), 1)[0])


def _ordered_sizes(table: Table) -> list[list[float]] | np.ndarray:
    """Sort each quantity's magnitudes in rising order, with NaN last. For a few ranks, lists are quicker."""
    if table.world_size <= 32 and table.finite(*COLUMNS):
        return [sorted(map(abs, table[name].tolist())) for name in COLUMNS]
    return np.sort(np.abs(readings(table)))


def _incident(quantity: int, size: float, level: float, world: int) -> Incident:
    return Incident(
        "loss_spike",
        f"Exploding {NAMES[quantity]}",
        list(range(world)),
        evidence=Evidence(
            found=f"{NAMES[quantity]} has reached a size of {size:.4g}, against about {level:.3g} before",
            remedy=EXPLOSION_REMEDY,
        ),
    )
