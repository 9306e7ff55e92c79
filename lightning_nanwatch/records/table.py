"""The numbers that all ranks share at each optimizer step: one row a rank.

On the wire a row is int32 words: the rank, the exchange's serial number, the bits of each float32 value, and a
checksum. Summing integers with the other ranks' zeros carries every bit unchanged, NaN included.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

HEADER = 2
#: Whole numbers up to this size, such as hashes, are exact in a float32 column.
EXACT = 1 << 24


def checksum_weights(width: int) -> np.ndarray:
    """Odd multipliers, so that a change to any one word changes the sum."""
    return ((np.arange(1, width + 1, dtype=np.uint32) * np.uint32(2654435761)) | 1).view(np.int32)


@dataclass(frozen=True)
class Table:
    """``table["loss"]`` is one float32 for each rank. A value that a rank did not set is 0."""

    columns: dict[str, int]
    values: np.ndarray

    @classmethod
    def of(cls, **columns: Sequence[float] | np.ndarray) -> "Table":
        """
        >>> Table.of(loss=[0.5, 2.0])["loss"].tolist()
        [0.5, 2.0]
        """
        values = np.array(list(columns.values()), dtype=np.float32).T
        return cls({name: index for index, name in enumerate(columns)}, values)

    @classmethod
    def from_wire(cls, columns: dict[str, int], words: np.ndarray) -> "Table":
        return cls(columns, words[:, HEADER:-1].view(np.float32))

    @property
    def world_size(self) -> int:
        return len(self.values)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.values[:, self.columns[name]]

    @cached_property
    def _extremes(self) -> tuple[list[float], list[float]]:
        """Each column's least and greatest value, NaN if it has one. Most of a healthy step is judged from these."""
        return np.minimum.reduce(self.values).tolist(), np.maximum.reduce(self.values).tolist()

    def low(self, name: str) -> float:
        return self._extremes[0][self.columns[name]]

    def high(self, name: str) -> float:
        return self._extremes[1][self.columns[name]]

    def agrees(self, name: str) -> bool:
        """Whether every rank has the same value."""
        return self.low(name) == self.high(name)

    def finite(self, *names: str) -> bool:
        return all(math.isfinite(self.low(name) + self.high(name)) for name in names)


def invalid_rows(words: np.ndarray, serial: int, weights: np.ndarray) -> list[int]:
    """The ranks whose row did not arrive as it was sent, or belongs to another step."""
    expected = words[:, :-1] @ weights
    sound = (expected == words[:, -1]) & (words[:, 0] == np.arange(len(words))) & (words[:, 1] == serial)
    return [] if sound.all() else np.flatnonzero(~sound).tolist()
