"""Judges from the table whether one rank's loss or local gradient norm has departed from the other ranks'.

Values are compared on a scale that is logarithmic away from zero, so a gap stands for a ratio. A gap counts when it
keeps its sign for several steps, is wide, and is far beyond the noise. The noise is taken from how the gaps change
between steps: a lasting fault does not inflate that, so no healthy past is needed.

It does not cover a fault on more than half of the ranks, or one that comes and goes from step to step.
"""

import math
from collections import deque
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident, listed, name_ranks
from lightning_nanwatch.records.table import Table

LOSS = 0
NORM = 1
COLUMNS = ("loss", "grad_norm")
NAMES = ("loss", "gradient norm")

_HUGE = float(np.finfo(np.float32).max)
_RATIO = 1.4
_EACH_STEP = math.log(_RATIO)  # This and the next are the smallest gaps that count.
_ON_AVERAGE = math.log(2)
_SIGMAS = 6.5
_SPAN = 10  # A gap is averaged over this many steps.
_MEMORY = 64  # The noise is measured over this many steps.
_MOST_STORED = 2048  # A checkpoint keeps about this many readings.


def readings(table: Table) -> np.ndarray:
    """Return the losses and norms as two rows. A norm that only overflowed is huge, and other bad values are NaN.

    >>> readings(Table.of(loss=[1, math.inf], grad_norm=[math.inf, 2], scale=[0, 0])).tolist()
    [[1.0, nan], [3.4028234663852886e+38, 2.0]]
    """
    values = np.array((table["loss"], table["grad_norm"]), dtype=np.float64)
    if not table.finite("loss", "grad_norm"):
        finite = np.isfinite(values)
        overflowed = finite[LOSS] & (values[NORM] == np.inf) & (table["scale"] == 0)
        values[~finite] = np.nan
        values[NORM, overflowed] = _HUGE
    return values


@dataclass(frozen=True)
class Outlier:
    """The ranks that have departed from the others.

    ``settled`` is False where there are two ranks and their past does not show which of them moved.
    ``from_start`` is True where the ranks have been apart since the run's first step.
    """

    ranks: list[int]
    quantity: int
    steps: int
    own: float  # This is the latest value on the first of the ranks.
    peers: float
    settled: bool = True
    from_start: bool = False

    def incident(self) -> Incident:
        name = NAMES[self.quantity]
        shown = f"{self.own:.4g} on rank {self.ranks[0]}"
        others = f"; so is that of {name_ranks(self.ranks[1:])}" if self.ranks[1:] else ""
        advice = f"compare the curves of rank {listed(self.ranks)} with the others' in TensorBoard, then look at its "
        since = "since the first step" if self.from_start else f"for {self.steps} steps"
        return Incident(
            "rank_outlier",
            f"{name.capitalize()} departs from the other ranks'",
            self.ranks,
            evidence=Evidence(
                found=f"{name} is {shown} against {self.peers:.4g} elsewhere, and has been apart {since}{others}",
                remedy=f"{advice}data and its device",
            ),
        )


class RankOutliers:
    """Finds the outliers of one optimizer.

    Args:
        compare_norms: False where ranks hold different parameters, so that their norms differ by design.
    """

    def __init__(self, world_size: int, compare_norms: bool = True) -> None:
        self._world = world_size
        self._quantities = (LOSS, NORM) if compare_norms else (LOSS,)
        # More ranks have more chances of a streak by luck.
        self._needed = 5 + (world_size > 16) + (world_size > 128)
        self._size = np.zeros((2, 1))  # This is the usual magnitude of each quantity.
        self._linear = np.full((2, 1), 1e-3)  # Below this share of that magnitude, the scale is linear.
        self._streaks = np.zeros((2, world_size))  # A streak is negative while the rank is below the others.
        self._gaps: deque[np.ndarray] = deque(maxlen=_SPAN)
        self._noise: deque[list[float]] = deque(maxlen=_MEMORY)
        self._pair: deque[np.ndarray] = deque(maxlen=_MEMORY)  # These past readings are kept only with two ranks.
        self._wide = [0, 0]  # This is an upper bound on each quantity's streaks.
        self._unrecorded: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=2 * _MEMORY)
        self._recent: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_MEMORY)
        self._first_readings: list[np.ndarray] = []  # These are the readings of the first steps.
        self._steps = 0
        self._blamed: tuple[int, bool] | None = None
        self._blamed_at = 0

    def state(self) -> dict[str, Any]:
        """The ranks' latest readings as plain values. With many ranks they are fewer."""
        recent = list(self._recent)[-max(_MOST_STORED // self._world, 2) :]
        first = self._first_readings
        return {"first": np.array(first).tolist(), "recent": np.array(recent, dtype=np.float64).tolist()}

    def restore(self, state: dict[str, Any]) -> None:
        self._first_readings = list(np.array(state["first"]))
        self._recent.extend(map(tuple, np.array(state["recent"])))
        self._unrecorded.extend(self._recent)
        self._wide = [self._needed] * 2

    def judge(self, table: Table) -> Outlier | None:
        if table.finite(*COLUMNS):
            self._recent.append((table["loss"], table["grad_norm"]))
        if len(self._first_readings) < self._needed and table.finite(*COLUMNS):
            self._first_readings.append(readings(table))
        if self._world < 2 or self._put_off(table):
            return None
        while self._unrecorded:
            self._record(np.array(self._unrecorded.popleft(), dtype=np.float64))
        if math.isnan((values := readings(table)).sum()):
            return None
        middle = self._record(values)
        lengths = np.abs(self._streaks)
        if lengths.max() < self._needed:
            return None
        for quantity in self._quantities:
            if not (ranks := self._apart(quantity, lengths[quantity], table["batch_size"])):
                continue
            steps = int(lengths[quantity, ranks[0]])
            early = self._apart_from_start(ranks[0])
            if self._world > 2:
                return Outlier(ranks, quantity, steps, values[quantity, ranks[0]], middle[quantity, 0], True, early)
            if self._blamed is None or self._steps - self._blamed_at > _MEMORY:
                self._blamed = self._rank_that_moved(quantity, steps)
            (rank, settled) = self._blamed
            self._blamed_at = self._steps
            return Outlier([rank], quantity, steps, values[quantity, rank], values[quantity, 1 - rank], settled, early)
        return None

    def _apart_from_start(self, rank: int) -> bool:
        """Return whether this rank's loss or norm was well to one side of its peers' at each of the first steps."""
        first = np.array(self._first_readings).reshape(-1, 2, self._world)[:, self._quantities]
        own = first[..., rank]
        peers = np.median(np.delete(first, rank, axis=2), axis=2)
        wide = np.abs(own - peers) > (1 - 1 / _RATIO) * np.maximum(np.abs(own), np.abs(peers))
        return bool((np.abs((np.sign(own - peers) * wide).sum(axis=0)) == self._needed).any())

    def _put_off(self, table: Table) -> bool:
        """Queue the step and return True if the table's extremes show that no streak is long enough yet."""
        ordinary = table.finite(*COLUMNS) and table.low("loss") >= 0
        for quantity in self._quantities:
            close = ordinary and table.high(COLUMNS[quantity]) <= _RATIO * table.low(COLUMNS[quantity])
            self._wide[quantity] = 0 if close else self._wide[quantity] + 1
        if not ordinary or max(self._wide) >= self._needed:
            return False
        self._steps += len(self._unrecorded) == self._unrecorded.maxlen  # The oldest step is dropped.
        self._unrecorded.append(self._recent[-1])
        return True

    def _record(self, values: np.ndarray) -> np.ndarray:
        """Note each rank's gap from the median rank, or from rank 0 if there are two, and return that reference."""
        self._steps += 1
        if self._world == 2:
            middle = values[:, :1]
            self._pair.append(values)
        else:
            half = (self._world - 1) // 2
            middle = np.partition(values, half, axis=1)[:, half : half + 1]
        if middle[LOSS, 0] < 0:
            self._linear[LOSS] = 0.5  # Ratios mean nothing where a loss crosses zero.
        self._size += (np.abs(middle) - self._size) * max(0.1, 1 / self._steps)
        unit = self._size * self._linear + 1e-20
        gaps = np.arcsinh(values / unit) - np.arcsinh(middle / unit)
        if self._gaps:
            self._noise.append(np.square(gaps - self._gaps[-1]).sum(axis=1).tolist())
        self._gaps.append(gaps)
        side = np.sign(gaps) * (np.abs(gaps) > _EACH_STEP)
        self._streaks = self._streaks * (self._streaks * side > 0) + side
        return middle

    def _apart(self, quantity: int, lengths: np.ndarray, sizes: np.ndarray) -> list[int]:
        ranks = np.flatnonzero(lengths >= self._needed)
        if not len(ranks):
            return []
        spans = np.minimum(lengths[ranks], _SPAN)
        newest_first = np.array([gaps[quantity] for gaps in reversed(self._gaps)])[:, ranks]
        widths = np.abs(newest_first.cumsum(axis=0)[spans.astype(int) - 1, np.arange(len(ranks))]) / spans
        clear = widths * np.sqrt(spans) > self._noise_threshold(quantity)
        if not clear.any():
            return []
        # A summed loss grows with the batch, and the norm of a mean shrinks with it.
        usual = sizes[0] if self._world == 2 else np.median(sizes)
        excused = np.abs(np.log(np.maximum(sizes[ranks], 1) / max(usual, 1)))
        return ranks[clear & (widths > _ON_AVERAGE + excused)].tolist()

    def _noise_threshold(self, quantity: int) -> float:
        changes = [each[quantity] for each in self._noise]
        # The largest recent change is left out, since the start of the fault is one.
        recent = sorted(changes[-_SPAN - 2 :])[:-1]
        variance = max(fmean(recent), fmean(changes[: -_SPAN - 2] + recent)) / (2 * (self._world - 1))
        return (_SIGMAS + 20 / (len(changes) * (self._world - 1))) * math.sqrt(variance)

    def _rank_that_moved(self, quantity: int, steps: int) -> tuple[int, bool]:
        """Return which of two ranks is the outlier, and whether their history shows it."""
        past = np.array(self._pair)
        levels = np.arcsinh(past / (self._size * self._linear + 1e-20))
        before = levels[:-steps, quantity][-6:]
        since = levels[-steps:]
        if len(before):
            moves = since[:3, quantity].mean(axis=0) - before.mean()
            rank = int(np.abs(moves).argmax())
            # A loss that falls may be the healthy one, learning while the other cannot.
            fall = before.min() - since[:3, quantity, rank].mean()
            learning = quantity == LOSS and moves[rank] < 0 and fall < math.log(4)
            if abs(moves[rank]) > max(_ON_AVERAGE, 2 * abs(moves[1 - rank]), 2 * before.std()) and not learning:
                return rank, True
        losses, norms = since.mean(axis=0)
        if quantity == NORM and past[-1, NORM].min() == 0:
            return int(norms.argmin()), False
        if quantity == LOSS or np.ptp(losses) > _ON_AVERAGE:
            return int(losses.argmax()), False
        # Lost activations shrink a gradient a few times over. A wider gap is more often one that has blown up.
        return int(norms.argmin() if np.ptp(norms) < math.log(5) else norms.argmax()), False
