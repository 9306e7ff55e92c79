"""Finds a wild value that many records hold, such as -999 for a missing target.

Its spikes come so often that their sizes pass for a heavy tail. But a tail has other values each time, so this looks at
the batches behind the jumps of the loss, and at calm ones, for one value that is only in the former.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable

import numpy as np

from lightning_nanwatch.checks.divergence.spike_examiner import Seen
from lightning_nanwatch.checks.divergence.spikes import Spike
from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident, name_ranks, record_key
from lightning_nanwatch.records.table import Table
from lightning_nanwatch.replay.samples.sightings import Sighting

_JUMP = 5.0  # A loss jumps if it is this many times the calm level.
_LOOKS = 40  # This many steps may be looked at in a row, and after that one in `_LOOK_EVERY`.
_LOOK_EVERY = 100
_MOST_RANKS = 4
_SIGHTINGS = 3
_ANY_VALUE = 1000.0  # Values this far out count as one, as those of records in another unit do.


_Key = tuple[str, float | None]


def value_key(sighting: Sighting) -> _Key:
    return sighting.path, sighting.value if sighting.ratio < _ANY_VALUE else None


class Sentinels:
    """Judges the steps of one optimizer. Every rank must give it the same tables and sightings."""

    def __init__(self) -> None:
        self._lows: deque[float] = deque(maxlen=32)
        self._allowance = float(_LOOKS)
        self._owes_calm_look = False
        self._jumps = 0
        self._in_jumps: Counter[_Key] = Counter()
        self._in_epoch: Counter[tuple[_Key, int | None]] = Counter()
        self._records: dict[_Key, set[Hashable]] = defaultdict(set)
        self._shared: set[_Key] = set()  # Several records hold these values.
        self._in_calm: set[_Key] = set()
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

    def judge(self, in_jumps: dict[int, Seen], in_calm: list[Sighting | None]) -> list[int]:
        """Note what those ranks' batches showed, and return the ranks that have jumped on a sentinel."""
        self._in_calm |= {value_key(each) for each in in_calm if each is not None}
        self._jumps += len(in_jumps)
        keys = {}
        for rank, seen in in_jumps.items():
            # Among values that are all alike, such as weights of 1 or rewards of 0, a rare large one is by design.
            if seen.sighting is not None and seen.sighting.rest_varies:
                keys[rank] = key = value_key(seen.sighting)
                self._in_jumps[key] += 1
                self._in_epoch[key, seen.epoch] += 1
                self._records[key] |= {record_key(each.entry()) for each in seen.samples[:1]} - {None}
        return [rank for rank, key in keys.items() if self._is_sentinel(key, in_jumps[rank].epoch)]

    def _is_sentinel(self, key: _Key, epoch: int | None) -> bool:
        """The largest record of a heavy tail comes again in each epoch, so the value must be in several records."""
        records = max(len(self._records[key]), self._in_epoch[key, epoch])
        if records >= _SIGHTINGS or key[1] is None:
            self._shared.add(key)
        is_common = self._in_jumps[key] >= max(_SIGHTINGS, self._jumps / 4)
        return is_common and key in self._shared and key not in self._in_calm


def sentinel_spike(spike: Spike) -> Incident:
    found = (
        f"the loss is {spike.size:.4g} on {name_ranks(spike.ranks)}, against about {spike.level:.3g}. Such a value was "
        f"in the batch at {_SIGHTINGS} or more of these jumps, and in no calm batch that was looked at"
    )
    return Incident(
        "loss_spike", "A wild value keeps making the loss jump", spike.ranks, evidence=Evidence(found=found)
    )
