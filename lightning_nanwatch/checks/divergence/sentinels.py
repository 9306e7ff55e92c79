"""Finds a wild value that many records hold, such as -999 for a missing target.

Its spikes come so often that their sizes pass for a heavy tail. But a tail has other values each time, so this looks at
the batches behind the jumps of the loss, and at calm ones, for one value that is only in the former.
"""

from collections import Counter, deque
from collections.abc import Hashable

import numpy as np

from lightning_nanwatch.checks.divergence.spikes import Spike
from lightning_nanwatch.records.incident import Incident, name_ranks
from lightning_nanwatch.records.table import Table
from lightning_nanwatch.replay.samples.sightings import Sighting

_JUMP = 5.0  # A loss jumps if it is this many times the calm level.
_LOOKS = 40  # This many steps may be looked at in a row, and after that one in `_LOOK_EVERY`.
_LOOK_EVERY = 100
_MOST_RANKS = 4
_SIGHTINGS = 3
_ANY_VALUE = 1000.0  # Values this far out count as one, as those of records in another unit do.


def value_key(sighting: Sighting) -> Hashable:
    return sighting.path, sighting.value if sighting.ratio < _ANY_VALUE else None


class Sentinels:
    """Judges the steps of one optimizer. Every rank must give it the same tables and sightings."""

    def __init__(self) -> None:
        self._lows: deque[float] = deque(maxlen=32)
        self._allowance = float(_LOOKS)
        self._owes_calm_look = False
        self._jumps = 0
        self._in_jumps: Counter[Hashable] = Counter()
        self._in_calm: set[Hashable] = set()
        self.level = 0.0

    def ranks_to_look_at(self, table: Table, must_look: bool = False) -> tuple[list[int], list[int]]:
        """Return some ranks whose loss has jumped and some that are calm. At most steps both lists are empty."""
        self._allowance = min(self._allowance + 1 / _LOOK_EVERY, _LOOKS)
        if not 0 < table.low("loss") <= table.high("loss") < np.inf:
            return [], []
        self._lows.append(table.low("loss"))
        self.level = sorted(self._lows)[len(self._lows) // 4]
        is_wanted = table.high("loss") > _JUMP * self.level or self._owes_calm_look
        if not is_wanted or (self._allowance < 1 and not must_look):
            return [], []
        self._allowance = max(self._allowance - 1, 0)
        jumped = np.flatnonzero(table["loss"] > _JUMP * self.level).tolist()
        calm = np.flatnonzero(table["loss"] <= 2 * self.level).tolist()
        self._owes_calm_look = bool(jumped) and not calm
        return jumped[:_MOST_RANKS], calm[:_MOST_RANKS]

    def judge(self, in_jumps: dict[int, Sighting | None], in_calm: list[Sighting | None]) -> list[int]:
        """Note what those ranks' batches showed, and return the ranks that have jumped on a sentinel."""
        self._in_calm |= {value_key(each) for each in in_calm if each is not None}
        # Among values that are all alike, such as weights of 1 or rewards of 0, a rare large one is there by design.
        keys = {rank: value_key(each) for rank, each in in_jumps.items() if each is not None and each.rest_varies}
        self._jumps += len(in_jumps)
        self._in_jumps.update(keys.values())
        needed = max(_SIGHTINGS, self._jumps / 4)
        return [rank for rank, key in keys.items() if self._in_jumps[key] >= needed and key not in self._in_calm]


def sentinel_spike(spike: Spike) -> Incident:
    found = (
        f"the loss is {spike.size:.4g} on {name_ranks(spike.ranks)}, against about {spike.level:.3g}. Such a value was "
        f"in the batch at {_SIGHTINGS} or more of these jumps, and in no calm batch that was looked at"
    )
    return Incident("loss_spike", "A wild value keeps making the loss jump", spike.ranks, details={"Found": found})
