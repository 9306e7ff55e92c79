"""The one collective of each step, which gives every rank the rows of all ranks."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_nanwatch.records.internal_errors import Tolerance
from lightning_nanwatch.records.table import Checksums, Table, checksum_weights

Row = dict[str, Tensor | float]
# The first tables test the collective that averages the gradients. Later ones use an all-gather, which is quicker.
_ALL_REDUCES = 10


class Received(NamedTuple):
    table: Table
    invalid: list[int]  # The rows of these ranks arrived damaged.
    local: dict[str, np.ndarray]


class Exchange:
    """Sends this rank's row and returns the table. Reading the result is the step's one host sync.

    A value may be a Python number or a 0-dim tensor on the device. Tensors in adjacent columns are written by one op,
    so put the columns that every step fills next to each other.

    Args:
        switches: Up to 31 more columns that are 0 or 1. They travel as the bits of one word.
        tolerance: The context in which the row is written. If that fails, the row is sent as ``unmeasured``.
    """

    def __init__(
        self,
        columns: Iterable[str],
        switches: Iterable[str],
        rank: int,
        world_size: int,
        device: torch.device,
        tolerance: Tolerance,
    ) -> None:
        self._tolerance = tolerance
        self._columns = {name: index for index, name in enumerate(dict.fromkeys(columns))}
        self._bits = {name: 1 << index for index, name in enumerate(dict.fromkeys(switches))}
        self._masks = np.array(list(self._bits.values()), np.int32)
        self._table_columns = {name: index for index, name in enumerate([*self._columns, *self._bits])}
        self._rank = rank
        self._world_size = world_size
        width = len(self._columns) + 1
        self._checksums = Checksums(width, world_size)
        self._weights = torch.from_numpy(checksum_weights(width)).to(device)
        self._flat = torch.zeros(world_size * (width + 1), dtype=torch.int32, device=device)
        self._floats = self._flat.view(torch.float32)
        self._words = self._flat.view(world_size, -1)
        self._sent = 0
        self._work: dist.Work | None = None
        self.is_unread = False
        self._own = self._words[rank]
        self._checksum = self._words[rank, -1]
        # The memory is pinned so that the upload does not block. It can be reused once the result has been read.
        self._staging = torch.zeros(
            self._words.shape, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda"
        )
        staged = self._staging.numpy()[rank]
        self._staged_words = staged.data
        self._staged_floats = staged.view(np.float32).data
        self._blank = np.zeros_like(staged).data
        self._spans: dict[tuple[str, ...], list[tuple[list[str], Tensor]]] = {}

    def send(self, row: Row) -> None:
        """Begin the collective. A table that is still unread is given up."""
        self._wait()
        self.is_unread = True
        self._checksums.advance()
        written = False
        with self._tolerance:
            self._write(row)
            written = True
        if not written:
            self._write_on_host({**row, "unmeasured": 1})
        if self._world_size > 1:
            self._sent += 1
            if self._sent <= _ALL_REDUCES:
                dist.all_reduce(self._words)
            else:
                all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
                self._work = all_gather(self._flat, self._own, async_op=True)

    def _wait(self) -> None:
        work = self._work
        self._work = None
        if work is not None:
            work.wait()

    def receive(self, local: dict[str, Tensor]) -> Received:
        """Read the table, together with these float32 vectors of this rank's own."""
        self._wait()
        self.is_unread = False
        joined = None
        with self._tolerance:
            joined = torch.cat([self._floats, *local.values()])
        if joined is None:
            joined = self._floats.clone()
            local = {}
        memory = joined.cpu().numpy()  # This host sync is intended.
        end = self._floats.shape[0]
        floats = memory[:end].reshape(self._world_size, -1)
        words = floats.view(np.int32)
        values = np.concatenate((floats[:, :-2], words[:, -2:-1] & self._masks != 0), 1)
        read = {}
        for name, vector in local.items():
            start = end
            end += vector.shape[0]
            read[name] = memory[start:end]
        return Received(Table(self._table_columns, values), self._checksums.invalid_rows(words), read)

    def _stage(self, row: Row) -> dict[str, Tensor]:
        """Write the row's Python numbers and its tag on the host, and return its tensors."""
        self._staged_words[:] = self._blank
        self._staged_words[-1] = self._checksums.first_tag + self._rank
        tensors = {}
        for name, value in row.items():
            if isinstance(value, Tensor):
                tensors[name] = value
            elif name in self._bits:
                self._staged_words[-2] |= self._bits[name] if value else 0
            else:
                self._staged_floats[self._columns[name]] = value
        return tensors

    def _write_on_host(self, row: Row) -> None:
        """Write the row without its tensors after a device op has failed, so that no rank is left waiting."""
        self._stage(row)
        words = np.asarray(self._staged_words)
        words[-1] = words.dot(checksum_weights(len(words) - 1))
        self._words.copy_(self._staging)

    def _write(self, row: Row) -> None:
        tensors = self._stage(row)
        self._words.copy_(self._staging, non_blocking=True)
        for names, place in self._spans_of(tuple(tensors)):
            torch.stack([tensors[name] for name in names], out=place)
        torch.sum(self._own * self._weights, 0, dtype=torch.int32, out=self._checksum)

    def _spans_of(self, names: tuple[str, ...]) -> list[tuple[list[str], Tensor]]:
        """Split these columns into groups of adjacent ones, and return each group with its slice of this rank's row."""
        if names not in self._spans:
            groups: dict[int, list[str]] = {}
            for count, name in enumerate(sorted(names, key=self._columns.__getitem__)):
                groups.setdefault(self._columns[name] - count, []).append(name)
            floats = self._own.view(torch.float32)
            self._spans[names] = [(g, floats.narrow(0, self._columns[g[0]], len(g))) for g in groups.values()]
        return self._spans[names]
