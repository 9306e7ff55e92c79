"""Hashes that tell whether two ranks hold the same thing."""

import zlib
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from lightning_nanwatch.records.table import EXACT
from lightning_nanwatch.utils.batches import leaves, some_of
from lightning_nanwatch.utils.tensors import dense, has_values, is_plain

_CHUNK = 1 << 22  # Hashing this many words at a time bounds the scratch memory.
_WORDS = {1: torch.int8, 2: torch.int16}
_SMALL = 2048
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
        total = total * 31 + _mixed_sum(chunk)
    return total


def _mixed_sum(words: Tensor) -> Tensor:
    """Hash along the last axis.

    Each stage is invertible for a given position; the shifts keep changes in different words from cancelling.
    """
    mixed = torch.arange(words.shape[-1], dtype=torch.int32, device=words.device).mul_(_MIX) + words
    for _ in range(2):
        mixed = mixed.bitwise_xor_((mixed >> 15).bitwise_and_(0x1FFFF)).mul_(_MIX)
    return mixed.sum(-1, dtype=torch.int32)


def hashes(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Each tensor's ``tensor_hash``, in an order that depends only on their shapes. Small ones are hashed together."""
    return _hashes(tensors, device)[0]


def _hashes(tensors: Sequence[Tensor], device: torch.device) -> tuple[Tensor, list[int]]:
    kinds: dict[object, list[int]] = {}
    for index, each in enumerate(tensors):
        is_small = is_plain(each) and 0 < each.numel() <= _SMALL
        kinds.setdefault((each.device, each.dtype, each.shape) if is_small else index, []).append(index)
    parts = [torch.zeros(0, dtype=torch.int32, device=device)]
    for indices in kinds.values():
        for start in range(0, len(indices), _CHUNK // _SMALL):
            group = [tensors[index] for index in indices[start : start + _CHUNK // _SMALL]]
            parts.append(_hash_alike(group).to(device, non_blocking=device.type != "cpu"))
    return torch.cat(parts), [index for indices in kinds.values() for index in indices]


@torch.no_grad()
def _hash_alike(group: list[Tensor]) -> Tensor:
    if len(group) == 1:
        return tensor_hash(group[0])[None]
    rows = torch.stack(group).reshape(len(group), -1).contiguous()
    return _mixed_sum(rows.view(_WORDS.get(rows.element_size(), torch.int32)))


def _hash_of_values(values: list[object], device: torch.device) -> Tensor | int:
    texts = text_hash(repr([each for each in values if isinstance(each, (str, bytes, int, float))]))
    tensors = [each for each in values if isinstance(each, Tensor) and has_values(each)]
    return hashes(tensors[:8], device).sum(dtype=torch.int32) + texts if tensors else texts


def batch_hash(batch: object, device: torch.device, prefix: str = "") -> Tensor:
    """Hash the part of a batch under ``prefix`` to fit a column of the table, without waiting for the device."""
    total = torch.zeros((), dtype=torch.int32, device=device)
    for leaf in (leaf for path, leaf in leaves(batch, skims=True) if path.startswith(prefix)):
        if isinstance(leaf, Tensor) and has_values(leaf):
            total = total * 31 + tensor_hash(leaf).to(device, non_blocking=True)
        elif isinstance(leaf, np.ndarray) and leaf.dtype != object:
            total = total * 31 + zlib.crc32(leaf.tobytes()) % EXACT
        else:
            total = total * 31 + _hash_of_values(some_of(leaf), device)
    return (total >> 8).float()


def tensor_hashes(tensors: Iterable[Tensor], device: torch.device) -> list[int]:
    """Return one hash for each tensor, with a single host sync."""
    values, places = _hashes(list(tensors), device)
    return [value for _, value in sorted(zip(places, values.tolist() if places else [], strict=True))]


def weights_hash(module: nn.Module, device: torch.device) -> int:
    return text_hash(str(tensor_hashes(filter(has_values, module.parameters()), device)))
