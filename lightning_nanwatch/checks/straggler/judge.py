"""Judges from the table whether the same ranks keep the others waiting.

A rank that waits in a collective within its step counts that wait as its own time. That can hide a straggler, but it
cannot make a waiting rank look slower than the one that it waits for.
"""

from collections import deque

import numpy as np

from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.table import Table

_WINDOW = 20  # The ranks are judged over this many exchanges.
_LEAST_SECONDS = 0.01  # A gap below this in one step is noise.
_LEAST_TOTAL = 0.5  # The others must lose this many seconds in a window.
_DATA_SHARE = 0.25
# A device's own clock times the steps on an accelerator. On a CPU, other programs can make a rank twice as slow.
_COMPUTE_SHARE = {True: 0.2, False: 0.6}
_TIMES = ("data_wait", "step_time", "between", "until_collective")


class Stragglers:
    def __init__(self, on_accelerator: bool) -> None:
        self._share = _COMPUTE_SHARE[on_accelerator]
        self._tables: deque[Table] = deque(maxlen=_WINDOW)
        self._steps = 0
        self._last_gap = -_WINDOW

    @property
    def needs_sizes(self) -> bool:
        """Whether the next row should count its batch's values, which is needed only while the ranks' times differ."""
        return self._steps - self._last_gap < _WINDOW

    def judge(self, table: Table) -> Incident | None:
        self._steps += 1
        self._tables.append(table)
        if sum([table.high(name) - table.low(name) for name in _TIMES]) > _LEAST_SECONDS:
            self._last_gap = self._steps
        if self._steps % 4 or self._steps <= _WINDOW or not self.needs_sizes:
            return None
        data, step, between, until_collective = (
            np.array([each[name] for each in self._tables], dtype=float) for name in _TIMES
        )
        total = data + step + between
        wall = np.sort(total.max(axis=1))[:-2].sum()  # The two longest steps may have compiled or saved a checkpoint.
        larger = np.maximum(self._ratio("batch_size"), self._ratio("values"))

        # A loader with workers is late only at some steps.
        excess = data - _typical(data) * larger
        lost = np.sort(excess, axis=0)[:-2].sum(axis=0)
        is_slow = (lost > max(_LEAST_TOTAL, _DATA_SHARE * wall)) & (data.sum(axis=0) > 3 * _typical(data).sum())
        if ranks := np.flatnonzero(is_slow & ((excess > _LEAST_SECONDS).sum(axis=0) >= 4)).tolist():
            return _incident(ranks, lost[ranks].max() / wall, data, is_data=True)

        # Attention takes time with the square of a sequence's length.
        longer = np.maximum(self._ratio("values") / self._ratio("batch_size"), 1)
        for computing in (step + between, until_collective + between):
            excess = data + computing - _typical(data + computing) * larger * longer
            is_late = excess > np.maximum(_LEAST_SECONDS, self._share * total)
            lost = np.sort(excess, axis=0)[:-2].sum(axis=0)
            if ranks := np.flatnonzero((is_late.sum(axis=0) >= _WINDOW - 2) & (lost > _LEAST_TOTAL)).tolist():
                return _incident(ranks, lost[ranks].max() / wall, computing, is_data=False)
        return None

    def _ratio(self, column: str) -> np.ndarray:
        """Each rank's sum of a column over the typical rank's, or 1 if it is less."""
        sums = np.sum([each[column] for each in self._tables], axis=0, dtype=float)[None]
        return np.maximum(sums / np.maximum(_typical(sums), 1), 1)


def _typical(values: np.ndarray) -> np.ndarray:
    """The median over the ranks at each step, which for two ranks is the lower one."""
    middle = (values.shape[1] - 1) // 2
    return np.partition(values, middle, axis=1)[:, middle : middle + 1]


def _incident(ranks: list[int], share: float, seconds: np.ndarray, is_data: bool) -> Incident:
    own = seconds[:, ranks[0]].mean()
    usual = _typical(seconds).mean()
    what = "waits for its loader" if is_data else "computes"
    found = (
        f"the other ranks have lost {min(share, 0.99):.0%} of their time over the last {_WINDOW} steps. "
        f"Rank {ranks[0]} {what} for {own:.3g} s in each step, against {usual:.3g} s elsewhere"
    )
    if is_data:
        reason = "the time goes to the loader"
        remedy = "look at this host's disk, network and free cores, at num_workers, and at the sizes of its files"
    else:
        reason = "the time goes to computing, and not to the loader or to a larger batch"
        remedy = "look for work that only this rank does, and for a device that is shared or hot; run `nanwatch doctor`"
    evidence = Evidence(found=found, reason=reason, remedy=remedy)
    return Incident(
        "straggler", "A rank holds up the others", ranks, cause="data" if is_data else "unknown", evidence=evidence
    )
