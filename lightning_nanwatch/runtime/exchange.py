"""The one all-reduce a step that gives every rank every rank's row."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_nanwatch.records.table import HEADER, Table, checksum_weights, invalid_rows

Row = dict[str, Tensor | float]


class Exchange:
    """Values may be Python numbers or 0-dim tensors on the device. Reading the result is the step's one host sync."""

    def __init__(self, columns: Iterable[str], rank: int, world_size: int, device: torch.device) -> None:
        self._columns = {name: index for index, name in enumerate(dict.fromkeys(columns))}
        self._rank, self._world_size, self._device = rank, world_size, device
        width = HEADER + len(self._columns)
        self._weights = checksum_weights(width)
        self._device_weights = torch.from_numpy(self._weights).to(device)
        self._words = torch.zeros(world_size, width + 1, dtype=torch.int32, device=device)
        self._own, self._checksum = self._words[rank, :-1], self._words[rank, -1]
        self._own_floats = self._own.view(torch.float32)
        # Pinned, so that the upload does not wait. It is free again once the result has been read.
        self._staging = torch.zeros(width, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self._host = self._staging.numpy()
        self._host_floats = self._host.view("float32")[HEADER:]
        self._positions: dict[tuple[int, ...], Tensor] = {}
        self._serial = 0

    def __call__(self, row: Row) -> tuple[Table, list[int]]:
        """Returns the table, and the ranks whose rows arrived damaged."""
        self._serial = self._serial % (1 << 30) + 1
        numbers, on_device = [0.0] * len(self._columns), {}
        for name, value in row.items():
            if isinstance(value, Tensor):
                on_device[HEADER + self._columns[name]] = value
            else:
                numbers[self._columns[name]] = value
        self._host[0], self._host[1], self._host_floats[:] = self._rank, self._serial, numbers

        self._words.zero_()
        self._own.copy_(self._staging, non_blocking=True)
        if on_device:
            self._own_floats.index_copy_(
                0, self._index(tuple(on_device)), torch.stack(list(on_device.values())).float()
            )
        torch.sum(self._own * self._device_weights, 0, dtype=torch.int32, out=self._checksum)
        if self._world_size > 1:
            dist.all_reduce(self._words)
        received = self._words.cpu().numpy().copy()  # the intended host sync
        return Table.from_wire(self._columns, received), invalid_rows(received, self._serial, self._weights)

    def _index(self, positions: tuple[int, ...]) -> Tensor:
        if positions not in self._positions:
            self._positions[positions] = torch.tensor(positions, device=self._device)
        return self._positions[positions]
