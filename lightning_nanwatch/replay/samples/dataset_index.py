"""Finds the dataset index of a position in a batch. The index is None if it cannot be known for certain."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.utils.data import Subset, default_collate

from lightning_nanwatch.capture.drawn_indices import has_own_iteration
from lightning_nanwatch.capture.step import MicroBatch
from lightning_nanwatch.replay.samples.mixing import blended_into, mixed_into
from lightning_nanwatch.replay.samples.reloading import Records, fetches_whole_batches
from lightning_nanwatch.utils.batches import copied, leaves, map_leaves, select, tensors_of


def underlying(dataset: Any, index: int) -> tuple[Any, int]:
    """The dataset under any ``Subset``, and the index there."""
    while isinstance(dataset, Subset):
        index = int(dataset.indices[index])
        dataset = dataset.dataset
    return dataset, index


def _alike(alone: object, row: object) -> bool:
    """Whether a sample that was collated alone equals this row of a batch, apart from padding, device and precision."""
    first = tensors_of(alone)
    second = tensors_of(row)
    for (_, own), (_, padded) in zip(first, second, strict=False):
        if own.ndim != padded.ndim or any(a > b for a, b in zip(own.shape, padded.shape, strict=True)):
            return False
        cropped = padded[tuple(slice(length) for length in own.shape)].cpu()
        if not torch.isclose(own.to(cropped.dtype).double(), cropped.double(), 0, 0, equal_nan=True).all():
            return False
    return 0 < len(first) == len(second)


def _keeps_order(collate: Callable[[list[Any]], object], items: list[Any]) -> bool:
    size = len(items)
    forwards = collate(list(map(copied, items)))
    backwards = collate(list(map(copied, items[::-1])))
    mirrored = select(backwards, list(range(size))[::-1], size)
    return _alike(forwards, mirrored) and not _alike(forwards, backwards)


def is_in_order(micro: MicroBatch, prefix: str, may_reorder: bool) -> bool:
    """Whether the positions in this loader's part of the batch are certainly those of the indices that it drew."""
    loader = micro.loaders[prefix]
    is_plain = (loader.collate_fn is default_collate or loader.batch_sampler is None) and not has_own_iteration(loader)
    return is_plain and len(micro.drawn[prefix]) == micro.size and not (may_reorder or fetches_whole_batches(loader))


def certain_indices(micro: MicroBatch, may_reorder: bool) -> list[int]:
    """The dataset index at each position, if that is known without loading a record."""
    prefix = loader_path(micro, None)
    return micro.drawn[prefix] if prefix is not None and is_in_order(micro, prefix, may_reorder) else []


def rows_of(micro: MicroBatch, prefix: str, positions: list[int]) -> dict[int, Any]:
    """A batch of one sample for each position, on the host, with only the tensors of this loader."""
    part = map_leaves(micro.batch, lambda path, leaf: leaf if path.startswith(prefix) else None)
    rows = {position: tensors_of(select(part, [position], micro.size)) for position in positions}
    return {position: {path: each.detach().cpu().clone() for path, each in row} for position, row in rows.items()}


class Sources(NamedTuple):
    """The places among a batch's records of those that may have gone into one of its rows."""

    places: list[int]
    is_mixed: bool = False


def trace_rows(records: Records, rows: dict[int, Any], size: int, may_reorder: bool) -> tuple[list[Sources], list[Any]]:
    """Return the sources of each row, and what the dataset gives at each of the places that they refer to."""
    if records.are_listed and not records.come_together:
        return _sources_of(records, rows, size, may_reorder), records.items
    singles = [records.load([index]) for index in records.indices]
    in_order = _dataset_keeps_order(records, singles)
    if in_order and records.are_listed:
        return _sources_of(records, rows, size, may_reorder), records.items
    if in_order and len(singles) == size and not may_reorder:
        return [Sources([position]) for position in rows], singles
    alone = [records.collate(copied(each)) for each in singles]
    matches = [{records.indices[at]: at for at, each in enumerate(alone) if _alike(each, row)} for row in rows.values()]
    return [Sources(list(same.values()) if len(same) == 1 else []) for same in matches], singles


def _dataset_keeps_order(records: Records, singles: list[Any]) -> bool:
    """Whether some field that tells the records apart comes in the same order as when they are loaded one by one."""

    def fields(record: Any) -> dict[str, str]:
        """A large field is told apart by the values that its summary shows."""
        return {path: repr(each) for path, each in leaves(record)}

    size = len(singles)
    rows = [[each] for each in records.items] if records.are_listed else None
    together = list(map(fields, rows or [select(records.items, [place], size) for place in range(size)]))
    apart = list(map(fields, singles))
    for path in apart[0]:
        values = [each.get(path) for each in apart]
        if (size == 1 or len(set(values)) > 1) and values == [each.get(path) for each in together]:
            return True
    return False


def _sources_of(records: Records, rows: dict[int, Any], size: int, may_reorder: bool) -> list[Sources]:
    """Match each row to the records, by collating them again. This draws random numbers.

    A row has several sources if ``collate_fn`` mixes or packs samples, and none if they cannot be known.
    """
    items = records.items
    collate = records.collate
    in_order = len(items) == size and not may_reorder
    alone: list[Any] = [None] * len(items)
    with suppress(Exception):  # A function that packs samples may need more than one.
        alone = [collate([copied(item)]) for item in items]
    found = []
    for position, row in rows.items():
        mixed = [] if may_reorder else mixed_into(collate, items, position, size)
        same = {records.indices[place]: place for place, each in enumerate(alone) if _alike(each, row)}
        if mixed is None and not same:
            found.append(Sources(blended_into(row, alone) or [position] * in_order, is_mixed=True))
        elif mixed and len(mixed) > 1:
            found.append(Sources(mixed, is_mixed=True))
        elif in_order and _keeps_order(collate, items):
            found.append(Sources(mixed or [position]))  # A function that reverses its samples gets here too.
        elif len(items) > size:  # A row that several samples were packed into begins like the first.
            found.append(Sources(mixed or [], is_mixed=True))
        elif same:
            found.append(Sources(list(same.values()) if len(same) == 1 else []))
        else:  # The order may depend on values that have now been augmented in another way.
            found.append(Sources(mixed or [], is_mixed=True))
    return found


def loader_path(micro: MicroBatch, path: str | None) -> str | None:
    """The path of the loader that made this part of the batch, if its indices are known."""
    owners = [prefix for prefix in micro.drawn if len(micro.loaders) == 1 or (path or "").startswith(prefix)]
    return owners[0] if len(owners) == 1 else None


def under_subset(dataset: Any, index: int) -> int | None:
    return underlying(dataset, index)[1] if isinstance(dataset, Subset) else None
