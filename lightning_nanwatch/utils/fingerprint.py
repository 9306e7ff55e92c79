"""Hashes that tell whether two ranks hold the same thing."""

import zlib
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from lightning_nanwatch.records.table import EXACT
from lightning_nanwatch.utils.batches import leaves
from lightning_nanwatch.utils.tensors import dense, has_values

_CHUNK = 1 << 22  # Hashing this many words at a time bounds the scratch memory.
_WORDS = {1: torch.int8, 2: torch.int16}
_MIX = 0x2C1B3C6D


def text_hash(text: str) -> int:
    """Return a hash that fits a column of the table and is the same in every process."""
    return zlib.crc32(text.encode(errors="replace")) % EXACT


def tensor_hash(tensor: Tensor) -> Tensor:
    """A 32-bit hash of the bits, on the tensor's device. Any change to one 32-bit word changes it."""
    flat = dense(tensor).contiguous()
    flat = flat.as_strided((flat.numel(),), (1,))  # This is needed as one element is contiguous at any stride.
    words = flat.view(_WORDS.get(flat.element_size(), torch.int32))
    total = torch.zeros((), dtype=torch.int32, device=words.device)
    for chunk in words.split(_CHUNK):
        # Each stage is invertible for a given position; the shifts keep changes in different words from cancelling.
        mixed = torch.arange(len(chunk), dtype=torch.int32, device=chunk.device).mul_(_MIX).add_(chunk)
        for _ in range(2):
            mixed = mixed.bitwise_xor_((mixed >> 15).bitwise_and_(0x1FFFF)).mul_(_MIX)
        total = total * 31 + mixed.sum(dtype=torch.int32)
    return total


def batch_hash(batch: object, device: torch.device, prefix: str = "") -> Tensor:
    """Hash the part of a batch under ``prefix`` to fit a column of the table, without waiting for the device."""
    total = torch.zeros((), dtype=torch.int32, device=device)
    for leaf in (leaf for path, leaf in leaves(batch) if path.startswith(prefix)):
        if isinstance(leaf, Tensor) and has_values(leaf):
            total = total * 31 + tensor_hash(leaf).to(device, non_blocking=True)
        elif isinstance(leaf, np.ndarray) and leaf.dtype != object:
            total = total * 31 + zlib.crc32(leaf.tobytes()) % EXACT
        elif isinstance(leaf, (str, bytes, int, float, list, tuple)):
            total = total * 31 + text_hash(repr(leaf))
    return (total >> 8).float()


def tensor_hashes(tensors: Iterable[Tensor], device: torch.device) -> list[int]:
    """Return one hash for each tensor, with a single host sync."""
    hashes = [tensor_hash(tensor).to(device) for tensor in tensors]
    return torch.stack(hashes).tolist() if hashes else []


def weights_hash(module: nn.Module, device: torch.device) -> int:
    return text_hash(str(tensor_hashes(filter(has_values, module.parameters()), device)))
