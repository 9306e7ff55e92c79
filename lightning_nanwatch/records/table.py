"""The numbers that all ranks share at each optimizer step, with one row for each rank.

A row is sent as int32 words: the bits of each float32 value, and a checksum. Each rank has zeros for the other ranks'
rows, so an all-reduce carries every bit unchanged, even of a NaN, as an all-gather does. The checksum is a weighted sum
of the words plus a tag that identifies the exchange and the rank. A row from another step, or in another rank's place,
therefore fails it too.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

#: Whole numbers up to this size, such as hashes, are exact in a float32 column.
EXACT = 1 << 24


class Table:
    """``table["loss"]`` is one float32 for each rank. A value that a rank did not set is 0.

    Most checks need only a column's ``low`` and ``high`` on a healthy step. Both are NaN if the column holds a NaN.
    """

    __slots__ = ("_all_finite", "columns", "high", "low", "values", "world_size")

    def __init__(self, columns: dict[str, int], values: np.ndarray) -> None:
        self.columns = columns
        self.values = values
        self.world_size = len(values)
        lows = np.minimum.reduce(values).tolist()
        highs = np.maximum.reduce(values).tolist()
        # The checks ask for these some sixty times in a step, so they are lookups and no methods.
        self.low: Callable[[str], float] = dict(zip(columns, lows, strict=True)).__getitem__
        self.high: Callable[[str], float] = dict(zip(columns, highs, strict=True)).__getitem__
        self._all_finite = math.isfinite(sum(lows) + sum(highs))

    @classmethod
    def of(cls, **columns: Sequence[float] | np.ndarray) -> "Table":
        """Build a table from its columns.

        >>> Table.of(loss=[0.5, 2.0])["loss"].tolist()
        [0.5, 2.0]
        """
        values = np.array(list(columns.values()), dtype=np.float32).T
        return cls({name: index for index, name in enumerate(columns)}, values)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.values[:, self.columns[name]]

    def agrees(self, name: str) -> bool:
        """Whether every rank has the same value."""
        return self.low(name) == self.high(name)

    def finite(self, *names: str) -> bool:
        return self._all_finite or all(math.isfinite(self.low(name) + self.high(name)) for name in names)


def checksum_weights(width: int) -> np.ndarray:
    """Return a weight for each value, and 1 for the tag. All are odd, so changing any one word changes the sum."""
    weights = (np.arange(1, width + 1, dtype=np.uint32) * np.uint32(2654435761)) | 1
    return np.append(weights.view(np.int32), np.int32(1))


class Checksums:
    """Verifies the rows of each exchange. The current tag of rank ``r`` is ``first_tag + r``, which is never 0."""

    def __init__(self, width: int, world_size: int) -> None:
        self.first_tag = 1
        self._world_size = world_size
        self._to_tag = -checksum_weights(width)
        self._to_tag[-1] = 1

    def advance(self) -> None:
        self.first_tag = (self.first_tag + self._world_size) % (1 << 30) + 1

    def invalid_rows(self, words: np.ndarray) -> list[int]:
        """The ranks whose row did not arrive as it was sent, or belongs to another step."""
        tags = words.dot(self._to_tag).tolist()
        first = self.first_tag
        if tags == list(range(first, first + self._world_size)):
            return []
        return [rank for rank, tag in enumerate(tags) if tag != first + rank]
