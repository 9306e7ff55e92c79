"""Judges from the table whether the loss or the gradient norm has jumped on some ranks and not on the others.

The highest value of each step is held against the history of such highest values, so that a heavy tail is judged by
its own past, whatever the number of ranks. A jump that lasts is left to the judge of outliers.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lightning_nanwatch.checks.divergence.levels import levels
from lightning_nanwatch.checks.divergence.outliers import COLUMNS, LOSS, NAMES, readings
from lightning_nanwatch.checks.divergence.spikes import HOLD, PATIENCE, Spike
from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident, name_ranks
from lightning_nanwatch.records.table import Table

_APART = 5.0  # A spike is at least this many times the value of the ranks that are normal.
_EXTREME = 1000.0  # A value this many times the highest so far is never accepted as one that recurs.


class RankSpikes:
    """Finds the spikes of one optimizer, in steps that are no spike on all ranks.

    Args:
        resumed: The run goes on from an earlier one, whose levels are not known.
        limit: How many spikes in a row the caller can pass over.
    """

    def __init__(self, resumed: bool = False, limit: int = PATIENCE) -> None:
        self._levels = levels(resumed)
        self._limit = max(1, min(limit, PATIENCE))
        self._highest = [0.0, 0.0]
        self._run_length = 0
        self._batch_size = 0.0
        self._held: list[tuple[int, Spike, Incident]] = []
        self._steps = 0

    def state(self) -> dict[str, Any]:
        return {"levels": [level.state() for level in self._levels], "highest": list(self._highest)}

    def restore(self, state: dict[str, Any]) -> None:
        for level, stored in zip(self._levels, state["levels"], strict=True):
            level.restore(stored)
        self._highest = list(state["highest"])

    def judge(self, table: Table) -> Spike | None:
        self._steps += 1
        size = table.low("batch_size")
        if table.high("last") and 0 < size < self._batch_size:  # Each sample weighs more in a short last batch.
            slack = self._batch_size / size
        else:
            slack = 1.0
            self._batch_size = size
        if table.finite(*COLUMNS):
            tops = [max(table.high(name), -table.low(name)) for name in COLUMNS]
        elif math.isnan(sum(tops := np.abs(readings(table)).max(axis=1).tolist())):
            return None
        self._levels[LOSS].signed |= table.low("loss") < 0
        spike = self._spike(table, 0, tops[0] / slack) or self._spike(table, 1, tops[1] / slack)
        self._run_length = self._run_length + 1 if spike else 0
        if self._run_length > self._limit:
            for level, top in zip(self._levels, tops, strict=True):
                level.adopt([top])
            self._run_length = 0
            spike = None
        if slack == 1 and not (spike and spike.is_extreme):
            for quantity, level in enumerate(self._levels):
                if (top := tops[quantity]) or level.steps:
                    level.learn(top, spike is not None)
                    self._highest[quantity] = max(self._highest[quantity], top)
        return spike

    def _spike(self, table: Table, quantity: int, top: float) -> Spike | None:
        level = self._levels[quantity]
        if level.steps and not level.is_spike(top):
            return None
        values = np.abs(readings(table)[quantity])
        normal = float(np.sort(values)[(table.world_size - 1) // 4])
        if not level.steps:  # At the first step only the other ranks can show what is normal.
            if not top > _EXTREME * normal > 0:
                return None
            level.learn(normal, False)
            self._highest[quantity] = normal
        usual = max(math.exp(level.mean), normal)
        if top < _APART * normal or not level.is_spike(top * math.exp(level.mean) / usual):
            return None
        ranks = [rank for rank in np.flatnonzero(values >= _APART * normal).tolist() if level.is_spike(values[rank])]
        return Spike(ranks, quantity, float(values.max()), usual, top > _EXTREME * self._highest[quantity])

    def forget_peak(self) -> None:
        """Leave the latest spike out of the history. One record that fails in every epoch is no heavy tail."""
        for level in self._levels:
            level.rise = None

    def hold(self, spike: Spike, incident: Incident) -> None:
        """Keep a warning back until the next steps have shown whether its size lasts or recurs."""
        self._held.append((self._steps, spike, incident))

    def amend(self, change: Callable[[Spike, Incident], Incident], age: int | None = None) -> None:
        """Change the warning, if any, that has waited for this many steps, or else the oldest."""
        for index, (step, spike, incident) in enumerate(self._held):
            if self._steps - step == age or (age is None and not index):
                self._held[index] = step, spike, change(spike, incident)

    @property
    def held(self) -> list[Incident]:
        return [incident for _, _, incident in self._held]

    def release(self, everything: bool = False) -> list[Incident]:
        """Return the warnings that have waited long enough, without those whose size has lasted or recurred."""
        return self._release([each for each in self._held if everything or self._steps - each[0] >= HOLD])

    def release_before(self, step: float) -> list[Incident]:
        return self._release([each for each in self._held if (each[2].step or 0) < step])

    def _release(self, due: list[tuple[int, Spike, Incident]]) -> list[Incident]:
        del self._held[: len(due)]
        return [incident for _, spike, incident in due if self._levels[spike.quantity].is_spike(spike.size)]


def rank_spike(spike: Spike) -> Incident:
    name = NAMES[spike.quantity]
    found = f"{name} has a size of {spike.size:.4g} on {name_ranks(spike.ranks)}, against about {spike.level:.3g}"
    evidence = Evidence(found=f"{found} before, and the other ranks have no spike", remedy="look at this step's batch")
    return Incident("loss_spike", f"Spike in the {name}", spike.ranks, evidence=evidence)
