"""Small tensors that must last through a long accumulation window, stored together in a few blocks.

Each tensor is several small allocations on the host. If those outlive the large batches between which they lie, glibc
cannot reuse the space of those batches, and the process grows as if none had been released.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.utils.batches import Opaque

_VALUES_PER_BLOCK = 1 << 14


class Packed(Opaque):
    """The location in a block of one tensor's values, which are stored as float32."""

    __slots__ = ("block", "shape", "start")

    def __init__(self, block: Tensor, start: int, shape: torch.Size) -> None:
        self.block = block
        self.start = start
        self.shape = shape


def unpacked(value: Any) -> Any:
    """The tensor for a ``Packed``, and any other value as it is."""
    if not isinstance(value, Packed):
        return value
    return value.block.narrow(0, value.start, value.shape.numel()).view(value.shape)


class Packer:
    def __init__(self, device: torch.device) -> None:
        self._block = torch.empty(0, dtype=torch.float32, device=device)
        self._used = 0

    def pack(self, value: Any) -> Any:
        """Copy a tensor into a block, without waiting for the device. Any other value is returned as it is."""
        if not isinstance(value, Tensor):
            return value
        if self._used + value.numel() > len(self._block):
            self._block = self._block.new_empty(max(_VALUES_PER_BLOCK, value.numel()))
            self._used = 0
        packed = Packed(self._block, self._used, value.shape)
        self._used += value.numel()
        if value.dtype == torch.float64:  # A finite value must stay finite in float32.
            value = value.where(~value.isfinite(), value.clamp(-1e38, 1e38))
        unpacked(packed).copy_(value.detach(), non_blocking=True)
        return packed
