"""Finds the dataset index of a position in a batch. The index is None if it cannot be known for certain."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import Subset, default_collate

from lightning_nanwatch.capture.step import MicroBatch
from lightning_nanwatch.capture.training import Data
from lightning_nanwatch.utils.batches import map_tensors, select, tensors_of
from lightning_nanwatch.utils.random_state import random_state_kept


def underlying(dataset: Any, index: int) -> tuple[Any, int]:
    """The dataset under any ``Subset``, and the index there."""
    while isinstance(dataset, Subset):
        dataset, index = dataset.dataset, int(dataset.indices[index])
    return dataset, index


def _alike(alone: object, row: object) -> bool:
    """Whether a sample that was collated alone equals this row of a batch, apart from padding, device and precision."""
    first, second = tensors_of(alone), tensors_of(row)
    for (_, own), (_, padded) in zip(first, second, strict=False):
        if own.ndim != padded.ndim or any(a > b for a, b in zip(own.shape, padded.shape, strict=True)):
            return False
        cropped = padded[tuple(slice(length) for length in own.shape)].cpu()
        if not torch.isclose(own.to(cropped.dtype).double(), cropped.double(), 0, 0, equal_nan=True).all():
            return False
    return 0 < len(first) == len(second)


def _keeps_order(collate: Callable[[list[Any]], object], items: list[Any]) -> bool:
    size = len(items)
    forwards, backwards = collate(list(items)), collate(items[::-1])
    mirrored = select(backwards, list(range(size))[::-1], size)
    return _alike(forwards, mirrored) and not _alike(forwards, backwards)


def _part(batch: object, prefix: str) -> object:
    return map_tensors(batch, lambda path, tensor: tensor if path.startswith(prefix) else None)


def dataset_indices(
    data: Data, device: torch.device, micro: MicroBatch, positions: list[int], path: str | None
) -> list[tuple[int | None, int | None]]:
    """Return each position's index in the loader's dataset and, if that is a ``Subset``, in the dataset under it.

    With several loaders, ``path`` must say whose part of the batch is meant. A custom ``collate_fn`` or transfer hook
    may reorder samples, so then the batch's samples are loaded again and matched.
    """
    loaders = data.loaders
    owners = [prefix for prefix in micro.drawn if len(loaders) == 1 or (path or "").startswith(prefix)]
    if len(owners) != 1:
        return [(None, None)] * len(positions)
    drawn, loader = micro.drawn[owners[0]], loaders[owners[0]]
    in_order = len(drawn) == micro.size and not data.may_reorder
    found: list[int | None] = [drawn[position] if in_order else None for position in positions]
    if not (in_order and (loader.collate_fn is default_collate or loader.batch_sampler is None)):
        with random_state_kept(device):
            try:
                items = [loader.dataset[index] for index in drawn]
                if not (in_order and _keeps_order(loader.collate_fn, items)):
                    alone = [loader.collate_fn([item]) for item in items]
                    rows = [select(_part(micro.batch, owners[0]), [position], micro.size) for position in positions]
                    matches = [{i for i, each in zip(drawn, alone, strict=True) if _alike(each, row)} for row in rows]
                    found = [each.pop() if len(each) == 1 else None for each in matches]
            except Exception:  # The dataset may work only in a loader's worker.
                found = [None] * len(positions)
    return [(index, None if index is None else under_subset(loader.dataset, index)) for index in found]


@contextmanager
def reloaded(data: Data, device: torch.device, micro: MicroBatch) -> Iterator[tuple[Any, list[int], list[Any]]]:
    """Yield the only loader, the batch's indices, and its samples as the dataset returns them now.

    Raises:
        LookupError: If the indices are not known, or there are several loaders.
    """
    drawn, loader = micro.drawn[""], data.loaders[""]
    with random_state_kept(device):
        yield loader, drawn, [loader.dataset[index] for index in drawn]


def under_subset(dataset: Any, index: int) -> int | None:
    return underlying(dataset, index)[1] if isinstance(dataset, Subset) else None
