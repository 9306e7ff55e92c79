"""The history of a loss or a gradient norm, which says how high a value must be to count as a spike."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

TINY = 1e-12
_SMOOTHING = 0.03  # This is the weight of a new step in the level.
_FIRST_STEPS = 3  # This many steps give the starting level.
_WARM_UP = 20  # The usual variation is not known before this many steps.
_SIGMAS = 6.0
_MEMORY = 500  # A peak is remembered for this many steps.
_RECURS = ((2, 40), (4, _MEMORY))  # A height recurs once this many peaks reach it within this many steps.
_LEARNT = ("steps", "mean", "start", "variance", "previous", "signed", "resumed")


@dataclass
class Level:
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

    def state(self) -> dict[str, Any]:
        """The history as plain values."""
        numbers = {name: getattr(self, name) for name in _LEARNT}
        return numbers | {"peaks": list(map(list, self.peaks))}

    def restore(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in _LEARNT})
        self.peaks.extend(map(tuple, state["peaks"]))

    def is_spike(self, size: float) -> bool:
        if size <= math.exp(self.mean) * self.over_level:  # Nearly every step ends here.
            return False
        return size > self._limit() and size > self._recurring_limit()

    def _limit(self) -> float:
        if not self.steps:
            return math.inf
        level = math.exp(self.mean)
        swing = math.sqrt(self.variance)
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
        value = math.log(size + TINY)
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
        height = value - self.mean
        top = self.rise[1] if self.rise else 0.0
        if height > top:
            self.rise = self.steps, height, value
        elif self.rise and height < top / 3:
            self.peaks.append(self.rise)
            self.rise = None

    def adopt(self, sizes: list[float]) -> None:
        """Take these latest sizes for the level from now on."""
        self.mean = self.previous = max(self.mean, math.log(sizes[-1] + TINY))
        self.start = max(self.start, math.log(max(sizes) + TINY))
        self.rise = None


def levels(resumed: bool) -> tuple[Level, Level]:
    """New histories for the loss and for the gradient norm."""
    return Level(8.0, 3.0, 5.0, resumed=resumed), Level(30.0, 10.0, 50.0, resumed=resumed)
