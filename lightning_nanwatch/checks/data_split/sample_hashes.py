"""Reduces each sample of a batch to one number, and collects those numbers without waiting for the device."""

import torch
from torch import Tensor

from lightning_nanwatch.utils.batches import tensors_of
from lightning_nanwatch.utils.tensors import is_plain

_VALUES = 256  # A sample's hash covers at most this many of its values.


def fields_of(batch: object, size: int, prefix: str) -> dict[str, Tensor]:
    """The tensors under this path that have one row for each sample."""
    usable = ((path, each) for path, each in tensors_of(batch, skims=True) if is_plain(each) and not each.is_complex())
    return {
        path: each for path, each in usable if path.startswith(prefix) and each.shape[:1] == (size,) and each.numel()
    }


def row_hashes(field: Tensor) -> Tensor:
    """A weighted sum for each row, which is the value itself for a row of one. Padding does not change it."""
    rows = field.detach().reshape(len(field), -1)
    if field.ndim == 2 and rows.shape[1] > 1 and not field.is_floating_point():  # These may be padded tokens.
        rows = (rows * (rows != rows[:, -1:]))[:, :_VALUES]
    else:
        rows = rows[:, :: rows.shape[1] // _VALUES + 1]
    weights = torch.arange(rows.shape[1], dtype=torch.float64, device=rows.device).cos()
    return (rows * weights).sum(1)


class Column:
    """Numbers in one block on the device, up to a limit."""

    def __init__(self, room: int, device: torch.device) -> None:
        self._values = torch.empty(room, dtype=torch.float64, device=device)
        self._used = 0

    @property
    def is_full(self) -> bool:
        return self._used == len(self._values)

    def extend(self, values: Tensor) -> None:
        values = values[: len(self._values) - self._used]
        self._values[self._used : self._used + len(values)].copy_(values, non_blocking=True)
        self._used += len(values)

    def read(self) -> list[float]:
        return self._values[: self._used].tolist()  # This host sync is intended.
