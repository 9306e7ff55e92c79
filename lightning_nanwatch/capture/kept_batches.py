"""Keeps a step's batches for a rerun, within a limit on memory."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_nanwatch.capture.packed import Packer
from lightning_nanwatch.capture.step import MicroBatch, changed_in_place
from lightning_nanwatch.compat.tensors import version_of
from lightning_nanwatch.utils.batches import batch_size, leaves, map_leaves, map_tensors, some_of
from lightning_nanwatch.utils.tensors import dense, has_values, is_float

MOST_BYTES = 256 << 20  # The last two batches are kept even if they take more.
MOST_MICRO_BATCHES = 256  # The limit is needed as manual optimization and SWA can go an epoch without an update.


class BatchKeeper:
    """Keeps each batch in containers of our own. Tensors are copied only if the model writes to its batches.

    Args:
        on_trim: Called when batches of the step under way have been released, to pack its other small tensors.
    """

    def __init__(self, device: torch.device, on_trim: Callable[[Packer], None]) -> None:
        self._device = device
        self._on_trim = on_trim
        self._packer: Packer | None = None
        self._previous: list[tuple[Tensor, int]] = []
        self._model_writes: bool | None = None  # This is not known before the first batch.
        self._kept: list[MicroBatch] = []
        self._memory: list[dict[int, int]] = []  # These map address to size for the oldest batches in ``_kept``.

    def keep(self, micro: MicroBatch, batch: object, usual_size: int) -> None:
        self._look_for_writes()
        clone = self._model_writes is not False
        self._model_writes = bool(self._model_writes)
        self._previous = versions = []

        def keep_tensor(_: str, tensor: Tensor) -> Tensor:
            if not tensor.is_inference():
                versions.append((tensor, version_of(tensor)))
            return tensor.detach().clone().requires_grad_(tensor.requires_grad) if clone else tensor

        micro.batch = map_tensors(batch, keep_tensor, skims=True)
        micro.size = batch_size(batch, len(next(iter(micro.drawn.values()), ())) or usual_size)
        micro.versions = [] if clone else versions
        self._kept.append(micro)
        if len(self._kept) > 2:
            self._trim()

    def _look_for_writes(self) -> None:
        if self._previous and changed_in_place(self._previous):
            self._model_writes = True
        self._previous = []

    def _trim(self) -> None:
        """Release the oldest batches until the rest fit, and keep only the ``outline`` of each one."""
        self._memory += [
            _blocks((micro.batch, micro.trace and micro.trace.tensors())) for micro in self._kept[len(self._memory) :]
        ]
        if len(self._kept) <= MOST_MICRO_BATCHES and sum([sum(each.values()) for each in self._memory]) <= MOST_BYTES:
            return
        # Batches that are views of one tensor share its memory, which is counted once.
        room = max(MOST_BYTES, _total(self._memory[-2:]))
        self._packer = packer = self._packer or Packer(self._device)
        while len(self._kept) > MOST_MICRO_BATCHES or _total(self._memory) > room:
            del self._memory[0]
            micro = self._kept.pop(0)
            batch = micro.batch
            micro.release()
            micro.outline = map_leaves(outline(batch, micro.size), lambda _, leaf: packer.pack(leaf))
        self._on_trim(packer)

    def release(self) -> None:
        """Let go of every batch, once its step has been decided."""
        self._look_for_writes()
        for micro in self._kept:
            micro.release()
        self._kept = []
        self._memory = []
        self._packer = None


def _blocks(batch: object) -> dict[int, int]:
    found = {}
    for _, leaf in leaves(batch, skims=True):
        if isinstance(leaf, Tensor):
            try:
                found[leaf.untyped_storage().data_ptr()] = leaf.untyped_storage().nbytes()
            except RuntimeError:  # Sparse tensors and some subclasses have no storage of their own.
                found[id(leaf)] = (dense(leaf) if has_values(leaf) else leaf).numel() * leaf.element_size()
        elif isinstance(leaf, np.ndarray):
            found[id(leaf)] = leaf.nbytes
        elif isinstance(leaf, (bytes, str, list, tuple, dict)) and leaf:
            values = some_of(leaf, 16)
            sizes = [len(each) if isinstance(each, (bytes, str)) else 8 for each in values]
            found[id(leaf)] = sum(sizes) * (1 if isinstance(leaf, (bytes, str)) else max(len(leaf) // 16, 1))
    return found


def _total(memory: list[dict[int, int]]) -> int:
    return sum({address: size for blocks in memory for address, size in blocks.items()}.values())


def outline(batch: object, size: int) -> Any:
    """Reduce each sample's floats to their minimum and maximum, and replace every other leaf with None.

    It still shows which part and which sample held a NaN or an Inf. Making it does not wait for the device.

    >>> outline({"x": torch.tensor([[1.0, 5, 3], [0, torch.inf, 2]]), "y": torch.tensor([0, 1])}, 2)
    {'x': tensor([[1., 5.],
            [0., inf]]), 'y': None}
    """

    def extremes(_: str, leaf: object) -> Tensor | None:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f":
            with suppress(TypeError):
                leaf = torch.tensor(leaf.copy())
        if not (isinstance(leaf, Tensor) and is_float(leaf) and has_values(leaf) and (values := dense(leaf)).numel()):
            return None
        values = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values)[..., None]
        axis = values.shape.index(size) if size in values.shape[:-1][:2] else None
        others = [each for each in range(values.ndim) if each != axis]
        both = torch.stack([values.amin(others), values.amax(others)], -1)
        return both[(None,) * (2 if axis is None else axis)]  # The samples stay on their axis.

    return map_leaves(batch, extremes, skims=True)
