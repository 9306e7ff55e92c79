"""Finds the dataset index of a position in a batch. The index is None if it cannot be known for certain."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.utils.data import Subset, default_collate

from lightning_nanwatch.capture.mixing import blended_into, mixed_into
from lightning_nanwatch.capture.step import MicroBatch
from lightning_nanwatch.utils.batches import map_tensors, select, tensors_of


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
    forwards, backwards = collate(copy.deepcopy(items)), collate(copy.deepcopy(items[::-1]))
    mirrored = select(backwards, list(range(size))[::-1], size)
    return _alike(forwards, mirrored) and not _alike(forwards, backwards)


def _part(batch: object, prefix: str) -> object:
    return map_tensors(batch, lambda path, tensor: tensor if path.startswith(prefix) else None)


class Sources(NamedTuple):
    indices: list[int]
    is_mixed: bool = False


def sources_of(micro: MicroBatch, positions: list[int], path: str | None, may_reorder: bool) -> list[Sources]:
    """For each position, the indices in the loader's dataset of the samples that may have gone into it.

    There are several if ``collate_fn`` mixes or packs samples, and none if they cannot be known. A custom
    ``collate_fn`` or transfer hook may reorder samples, so then the batch's samples are loaded again, which draws
    random numbers.
    """
    if (prefix := loader_path(micro, path)) is None:
        return [Sources([]) for _ in positions]
    drawn, loader = micro.drawn[prefix], micro.loaders[prefix]
    in_order = len(drawn) == micro.size and not may_reorder
    if in_order and (loader.collate_fn is default_collate or loader.batch_sampler is None):
        return [Sources([drawn[position]]) for position in positions]
    with suppress(Exception):  # The dataset may work only in a loader's worker.
        items, collate = [loader.dataset[index] for index in drawn], loader.collate_fn
        rows = [select(_part(micro.batch, prefix), [position], micro.size) for position in positions]
        alone = [None] * len(items)
        with suppress(Exception):  # A function that packs samples may need more than one.
            alone = [collate([copy.deepcopy(item)]) for item in items]
        found = []
        for position, row in zip(positions, rows, strict=True):
            mixed = [] if may_reorder else mixed_into(collate, items, position, micro.size)
            same = {index for index, each in zip(drawn, alone, strict=True) if _alike(each, row)}
            if mixed is None and not same:
                mixed = blended_into(row, alone) or [position] * in_order
                found.append(Sources([drawn[each] for each in mixed], is_mixed=True))
            elif mixed and len(mixed) > 1:
                found.append(Sources([drawn[each] for each in mixed], is_mixed=True))
            elif in_order and _keeps_order(collate, items):
                found.append(Sources([drawn[position]]))
            elif len(drawn) > micro.size:  # A row that several samples were packed into begins like the first.
                found.append(Sources([drawn[each] for each in mixed or ()], is_mixed=True))
            else:
                found.append(Sources(list(same) if len(same) == 1 else [drawn[e] for e in mixed or () if not same]))
        return found
    return [Sources([]) for _ in positions]


def loader_path(micro: MicroBatch, path: str | None) -> str | None:
    """The path of the loader that made this part of the batch, if its indices are known."""
    owners = [prefix for prefix in micro.drawn if len(micro.loaders) == 1 or (path or "").startswith(prefix)]
    return owners[0] if len(owners) == 1 else None


def under_subset(dataset: Any, index: int) -> int | None:
    return underlying(dataset, index)[1] if isinstance(dataset, Subset) else None
