"""The one all-reduce a step that gives every rank every rank's row."""

from collections.abc import Iterable

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_nanwatch.records.table import Checksums, Table, checksum_weights

Row = dict[str, Tensor | float]


class Exchange:
    """Values may be Python numbers or 0-dim tensors on the device. Reading the result is the step's one host sync.

    Tensors in neighbouring columns are written by one op, so those that every step has should come together.
    """

    def __init__(self, columns: Iterable[str], rank: int, world_size: int, device: torch.device) -> None:
        self._columns = {name: index for index, name in enumerate(dict.fromkeys(columns))}
        self._rank, self._world_size, width = rank, world_size, len(self._columns)
        self._checksums = Checksums(width, world_size)
        self._weights = torch.from_numpy(checksum_weights(width)).to(device)
        self._words = torch.zeros(world_size, width + 1, dtype=torch.int32, device=device)
        self._own, self._checksum = self._words[rank], self._words[rank, -1]
        # Pinned, so that the upload does not wait. It is free again once the result has been read.
        self._staging = torch.zeros(
            self._words.shape, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda"
        )
        staged = self._staging.numpy()[rank]
        self._staged_words, self._staged_floats = staged.data, staged.view(np.float32).data
        self._blank = np.zeros_like(staged).data
        self._spans: dict[tuple[str, ...], list[tuple[list[str], Tensor]]] = {}

    def __call__(self, row: Row) -> tuple[Table, list[int]]:
        """Returns the table, and the ranks whose rows arrived damaged."""
        self._write(row)
        if self._world_size > 1:
            dist.all_reduce(self._words)
        received = self._words.cpu().numpy().copy()  # the intended host sync
        return Table(self._columns, received.view(np.float32)[:, :-1]), self._checksums.invalid_rows(received)

    def _write(self, row: Row) -> None:
        self._checksums.advance()
        self._staged_words[:] = self._blank
        self._staged_words[-1] = self._checksums.first_tag + self._rank
        tensors = {}
        for name, value in row.items():
            if isinstance(value, Tensor):
                tensors[name] = value
            else:
                self._staged_floats[self._columns[name]] = value
        self._words.copy_(self._staging, non_blocking=True)
        for names, place in self._spans_of(tuple(tensors)):
            torch.stack([tensors[name] for name in names], out=place)
        torch.sum(self._own * self._weights, 0, dtype=torch.int32, out=self._checksum)

    def _spans_of(self, names: tuple[str, ...]) -> list[tuple[list[str], Tensor]]:
        """These columns in groups of neighbours, each with its place in this rank's row."""
        if names not in self._spans:
            groups: dict[int, list[str]] = {}
            for count, name in enumerate(sorted(names, key=self._columns.__getitem__)):
                groups.setdefault(self._columns[name] - count, []).append(name)
            floats = self._own.view(torch.float32)
            self._spans[names] = [(g, floats.narrow(0, self._columns[g[0]], len(g))) for g in groups.values()]
        return self._spans[names]
