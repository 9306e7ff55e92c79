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
from dataclasses import dataclass, field, replace

import numpy as np

from lightning_nanwatch.checks.divergence.outliers import COLUMNS, LOSS, NAMES, readings
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.table import Table

_TINY = 1e-12
_SMOOTHING = 0.03  # This is the weight of a new step in the level.
_FIRST_STEPS = 3  # This many steps give the starting level.
_WARM_UP = 20  # The usual variation is not known before this many steps.
_SIGMAS = 6.0
_MEMORY = 500  # A peak is remembered for this many steps.
_RECURS = ((2, 40), (4, _MEMORY))  # A height recurs once this many peaks reach it within this many steps.
_PATIENCE = 5  # After this many spikes in a row, a steady size becomes the new level.
# These are factors of growth a step. A size between them is watched until the skip limit.
_STEADY, _CLIMBING = 1.15, 1.35
_MOST_RISES = 3  # One more new level than this within 100 steps counts as a climb.
_HOLD = 40  # A warning waits this many steps to see whether the size lasts or recurs.


@dataclass
class _Level:
    """The history of one quantity. Its levels and peaks are kept as logarithms."""

    over_level: float
    over_start: float
    harmless: float  # A size below this is not a spike while the history is unreliable.
    steps: int = 0
    mean: float = 0.0
    start: float = 0.0  # This is the level of the first steps, or the highest level since.
    variance: float = 0.0
    previous: float = 0.0
    signed: bool = False
    resumed: bool = False  # After a resume, the starting level is not that of an untrained model.
    #: These are the step, the height above the level and the value of each peak that is over.
    peaks: deque[tuple[int, float, float]] = field(default_factory=lambda: deque(maxlen=_MEMORY // 2))
    rise: tuple[int, float, float] | None = None  # This is the peak that is not over yet.

    def is_spike(self, size: float) -> bool:
        return size > self._limit() and size > self._recurring_limit()

    def _limit(self) -> float:
        if not self.steps:
            return math.inf
        level, swing = math.exp(self.mean), math.sqrt(self.variance)
        above_start = math.exp(self.start) * self.over_start
        above_level = level * self.over_level * (3 if self.signed else 1)
        # Even a noisy quantity may not go far beyond the untrained model's value.
        above_swings = min(level * math.exp(_SIGMAS * swing), 10 * above_start)
        doubtful = self.signed or self.resumed or self.steps < _WARM_UP or swing > 0.7
        return max(above_start, above_level, above_swings, self.harmless * doubtful)

    def _recurring_limit(self) -> float:
        """Return how high the peaks that keep coming back may be expected to reach.

        A heavy tail goes on setting records, so this is three times the height that recurs, in logarithms, up to 30
        times the highest peak.
        """
        recurring = 0.0
        for count, steps in _RECURS:
            heights = sorted((height for step, height, _ in self.peaks if step >= self.steps - steps), reverse=True)
            recurring = max([recurring, *heights[count - 1 : count]])
        highest = max((value for step, _, value in self.peaks if step >= self.steps - _MEMORY), default=self.mean)
        return math.exp(min(self.mean + 3 * recurring, highest + math.log(30)))

    def learn(self, size: float, spike: bool) -> None:
        """Follow a step. A spike moves neither the level nor the swings, and counts only as a peak."""
        value = math.log(size + _TINY)
        if self.steps:
            self._note_peak(value)
        if spike:
            return
        if self.steps:
            change = min((value - self.previous) ** 2 / 2, 9.0)
            self.variance += (change - self.variance) * max(_SMOOTHING, 1 / (self.steps + _FIRST_STEPS))
        self.steps += 1
        self.previous = value
        if self.steps <= _FIRST_STEPS:
            self.start = self.mean = self.mean + (value - self.mean) / self.steps
        else:
            self.mean += max(value - self.mean, -3.0) * _SMOOTHING  # An exact zero must not drag the level down.
            self.start = max(self.start, self.mean)

    def _note_peak(self, value: float) -> None:
        height, top = value - self.mean, self.rise[1] if self.rise else 0.0
        if height > top:
            self.rise = self.steps, height, value
        elif self.rise and height < top / 3:
            self.peaks.append(self.rise)
            self.rise = None

    def adopt(self, sizes: list[float]) -> None:
        """Take these latest sizes for the level from now on."""
        self.mean = self.previous = max(self.mean, math.log(sizes[-1] + _TINY))
        self.start = max(self.start, math.log(max(sizes) + _TINY))
        self.rise = None


class Spikes:
    """Finds the spikes of one optimizer.

    Args:
        resumed: The run goes on from an earlier one, whose levels are not known.
        limit: How many spikes in a row the caller can pass over. A steady size is accepted before there are more.
    """

    def __init__(self, resumed: bool = False, limit: int = 2 * _PATIENCE) -> None:
        self._levels = (_Level(8.0, 3.0, 5.0, resumed=resumed), _Level(30.0, 10.0, 50.0, resumed=resumed))
        self._limit = limit
        self._batch_size = 0.0
        self._run_length = 0  # This counts the spikes in a row.
        self._latest: deque[dict[int, float]] = deque(maxlen=_PATIENCE + 1)  # These are the latest spikes' sizes.
        self._weights: deque[float] = deque(maxlen=40)  # These are the weights' norms at recent steps with no spike.
        self._rises: deque[int] = deque(maxlen=_MOST_RISES)  # A new level was accepted at each of these steps.
        #: This is the quantity and the size of the first spike in the current series.
        self.first = LOSS, 0.0
        #: This is True if the latest step was a spike that cannot be a new level.
        self.exploding = False

    def judge(self, table: Table) -> Incident | None:
        world, ordered, slack = table.world_size, _ordered_sizes(table), self._slack(table)
        self._levels[LOSS].signed |= -math.inf < table.low("loss") < 0 and table["loss"].item(0) < 0
        spike, typical = None, {}
        for quantity, level in enumerate(self._levels):
            # Three quarters of the ranks stand for all, since among hundreds one always has an easy batch.
            low, middle = float(ordered[quantity][(world - 1) // 4]), float(ordered[quantity][world // 2])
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
            self._run_length, self.exploding = 0, False
            self._weights.extend([weights] if weights else [])
        if slack == 1:
            for quantity, middle in typical.items():
                self._levels[quantity].learn(middle, spike is not None)
        return spike and _incident(*spike, math.exp(self._levels[spike[0]].mean), world)

    def is_spike(self, quantity: int, size: float) -> bool:
        """Return whether this size would be a spike, given all that has been seen by now."""
        return self._levels[quantity].is_spike(size)

    def _is_new_level(self, spike: tuple[int, float], typical: dict[int, float], weights: float) -> bool:
        """Note one more spike in a row, and accept its size as the level if it has stopped climbing."""
        quantity, size = spike
        if not self._run_length:
            self.first = spike
            self._latest.clear()
        self._run_length += 1
        self._latest.append(typical)
        steps, at_limit = self._levels[LOSS].steps, self._run_length > self._limit
        growth = _growth([each.get(quantity, size) for each in self._latest])
        # A change of task or of the loss leaves the weights as they were, and an explosion does not. Weights that
        # begin at zero grow quickly in any run, so a young run is given more room.
        earlier = list(self._weights)
        weights_grew = bool(earlier) and weights > (2 if len(earlier) > 24 else 20) * max(earlier[:-8] or earlier[:1])
        in_stages = len(self._rises) == _MOST_RISES and steps - self._rises[0] < 100
        far_beyond = quantity == self.first[0] and size > 1000 * self.first[1]
        self.exploding = weights_grew or in_stages or far_beyond or (at_limit and growth >= _CLIMBING)
        if self.exploding or not (at_limit or (self._run_length > _PATIENCE and growth < _STEADY)):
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
        self._spikes = Spikes(resumed)
        self._held: Incident | None = None
        self._size, self._age, self._has_warned = (LOSS, 0.0), 0, False

    def judge(self, table: Table, step: int = 0, epoch: int = 0, batch_idx: int | None = None) -> Incident | None:
        spike = self._spikes.judge(table)
        if self._has_warned:
            return spike
        if spike is not None and self._held is None:
            self._held, self._size = replace(spike, step=step, epoch=epoch, batch_idx=batch_idx), self._spikes.first
            self._age = 0
        self._age += 1
        return self.release() if self._spikes.exploding or (spike is None and self._age > _HOLD) else None

    def release(self) -> Incident | None:
        """Return the spike that is held back, if any, as a warning or a note according to the steps since."""
        held, self._held = self._held, None
        if held is None:
            return None
        if self._spikes.exploding or self._spikes.is_spike(*self._size):
            self._has_warned = True
            return held
        details = {"Found": f"The {held.details['Found']}, and that size has lasted or come back without climbing"}
        summary = f"The {NAMES[self._size[0]]} has a new level"
        return replace(held, summary=summary, severity="note", details=details)


def _growth(sizes: list[float]) -> float:
    """Return the factor by which these sizes grow at each step.

    >>> round(_growth([1, 2, 4]), 3), _growth([5])
    (2.0, inf)
    """
    if len(sizes) < 2:
        return math.inf
    return math.exp(np.polyfit(range(len(sizes)), np.log(np.array(sizes) + _TINY), 1)[0])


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
        details={
            "Found": f"{NAMES[quantity]} has reached a size of {size:.4g}, against about {level:.3g} before",
            "Next": "lower the learning rate or warm it up, above all if it was scaled with the number of devices; "
            "clip gradients; if the spike passes by itself, look at this step's batches",
        },
    )
