"""Inspects a loader's sampler and dataset, without loading a sample or advancing an iterator."""

import os
import zlib
from collections.abc import Iterator, Sized
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
)

from lightning_nanwatch.checks.data_split.judge_samplers import Contents, Split
from lightning_nanwatch.engine.capabilities import Epochs
from lightning_nanwatch.replay.samples.dataset_index import underlying
from lightning_nanwatch.utils.batches import leaves
from lightning_nanwatch.utils.fingerprint import text_hash

_ROWS = 8
_COMPARED = 20_000  # About this many indices of a dataset are compared. In a larger dataset they are evenly spaced.
_STORES = (Tensor, np.ndarray, np.memmap, list, tuple, range)  # Indexing a subclass may run the user's code.


def parts_of(loader: object, depth: int = 4) -> Iterator[object]:
    """Yield the loader, and the samplers and loaders that it wraps."""
    yield loader
    for value in getattr(loader, "__dict__", {}).values() if depth else ():
        wraps = hasattr(value, "__iter__") or hasattr(value, "_sampler")
        data = isinstance(value, (Tensor, nn.Module, Dataset)) and not hasattr(value, "_sampler")
        if wraps and hasattr(value, "__dict__") and (not data or isinstance(value, IterableDataset)):
            yield from parts_of(value, depth - 1)


def distributed_sampler(loader: object) -> DistributedSampler | None:
    return next((part for part in parts_of(loader) if isinstance(part, DistributedSampler)), None)


def has_torchs_sampler(loader: DataLoader) -> bool:
    """Whether the loader's length can be had without the user's sampler, which may draw its batches to count them."""
    return bool(loader.batch_size) and type(loader.sampler).__module__.startswith("torch.")


def shuffle_epoch(loader: object) -> tuple[object, int, tuple[int, ...]] | None:
    """Return the seed and epoch of a sampler that shuffles and depends on ``set_epoch`` for a new order.

    The hashes of a few rows come with them, since another dataset may well be read in the same order.
    """
    for part in parts_of(loader):
        epoch = getattr(part, "epoch", getattr(part, "_epoch", None))
        shuffles = getattr(part, "shuffle", not isinstance(part, IterableDataset)) is True
        if hasattr(part, "set_epoch") and epoch is not None and shuffles:
            rows = _row_hashes(loader.dataset) if isinstance(loader, DataLoader) else ()
            return getattr(part, "seed", None), int(epoch), rows
    return None


def stream_workers(loader: object) -> int:
    """Return how many workers each iterate over their own copy of an ``IterableDataset``."""
    return loader.num_workers if isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset) else 0


def may_draw_from_worker_seed(loader: object) -> bool:
    """False if a ``worker_init_fn`` may seed the workers anew, or if loading runs none of the user's code."""
    if not isinstance(loader, DataLoader) or loader.worker_init_fn is not None:
        return False
    dataset = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return type(dataset) not in (TensorDataset, *_STORES) or loader.collate_fn is not default_collate


def padding(loader: object, batches: float) -> tuple[int, int] | None:
    """Return how many samples the sampler repeats to even out the ranks, and the dataset's length.

    Return None if it repeats none, or if the evaluation stops after ``batches`` before the end of the loader.
    """
    sampler = distributed_sampler(loader)
    if sampler is None or not isinstance(loader, Sized) or batches < len(loader):
        return None
    total = len(sampler.dataset)  # type: ignore[arg-type]
    even = len(sampler) * sampler.num_replicas == sampler.total_size  # A subclass may leave the padding out.
    return (sampler.total_size - total, total) if even and sampler.total_size > total else None


def compared_indices(dataset: Any, indices: list[int]) -> list[int]:
    """Select the indices that the ranks compare, and return them as indices of the underlying dataset."""
    stride = len(underlying(dataset, 0)[0]) // _COMPARED + 1
    return [base for index in indices if (base := underlying(dataset, index)[1]) % stride == 0]


def _oversamples(dataset: object) -> bool:
    """Return whether a ``Subset`` lists samples more than once, as it does to balance classes."""
    while isinstance(dataset, Subset):
        indices = torch.as_tensor(dataset.indices[:1_000_000])
        if len(indices.unique()) < len(indices):
            return True
        dataset = dataset.dataset
    return False


def _row_hash(row: object) -> int:
    total = 0
    for _, leaf in leaves(row):
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.numel():
            leaf = leaf.detach().reshape(-1)[:1024].cpu().contiguous().view(torch.uint8).numpy()
        if isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype != object:
            total = zlib.crc32(leaf.flat[:4096].tobytes(), total)
        for item in leaf[:64] if isinstance(leaf, (list, tuple)) else [leaf]:
            # Only a path's last part is hashed, because nodes may mount the same files in different places.
            if isinstance(item, (str, os.PathLike, int, float)):
                total = zlib.crc32(os.path.basename(str(item)).encode(errors="replace"), total)
    return total


def _stored_row(dataset: Any, index: int, depth: int = 3) -> list[Any]:
    dataset, index = underlying(dataset, index)
    if isinstance(dataset, ConcatDataset):
        part = int(np.searchsorted(dataset.cumulative_sizes, index, side="right"))
        return _stored_row(dataset.datasets[part], index - ([0, *dataset.cumulative_sizes][part]), depth)
    held = [dataset, *getattr(dataset, "__dict__", {}).values(), *getattr(dataset, "__dict__", {}).get("tensors", ())]
    held += [column for each in held[1:] if type(each) is dict and len(each) < 64 for column in each.values()]
    stores = [each for each in held if type(each) in _STORES and getattr(each, "shape", None) != ()]
    row = [store[index] for store in stores if len(store) == len(dataset)]
    for inner in held[1:] if depth else ():  # A wrapper, such as one that adds a transform, holds an inner dataset.
        if isinstance(inner, Dataset) and isinstance(inner, Sized) and len(inner) == len(dataset):
            row += _stored_row(inner, index, depth - 1) or [underlying(inner, index)[1]] * isinstance(inner, Subset)
    # Failing that, samples may be cut from one long sequence, as a language model's are.
    return row or [store[index * len(store) // len(dataset)] for store in stores if len(store) > len(dataset)]


def _row_hashes(dataset: Any) -> tuple[int, ...]:
    if isinstance(dataset, IterableDataset):
        return ()
    with suppress(Exception):  # A dataset may store anything. Rows that cannot be read are not compared.
        rows = [_stored_row(dataset, int(index)) for index in np.linspace(0, len(dataset) - 1, _ROWS)]
        return tuple(map(_row_hash, rows)) if all(rows) else ()
    return ()


def _contents(dataset: Any) -> Contents:
    plain = {k: v for k, v in getattr(dataset, "__dict__", {}).items() if isinstance(v, (str, int, os.PathLike, range))}
    return Contents(len(dataset), _row_hashes(dataset), text_hash(repr(plain)))


def split_of(loader: object, epochs: Epochs) -> Split | None:
    """Describe how a ``DataLoader`` over a map-style dataset chooses its samples. Other loaders give None."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    dataset: Any = loader.dataset
    if not (isinstance(dataset, Sized) and len(dataset)):
        return None
    sampler = distributed_sampler(loader)
    base = underlying(dataset, 0)[0]
    if not isinstance(base, Sized):
        return None
    with_replacement = any(getattr(part, "replacement", False) is True for part in parts_of(loader))
    picked = None
    if isinstance(dataset, Subset):
        picked = [underlying(dataset, int(index))[1] for index in np.linspace(0, len(dataset) - 1, 256)]
    listed = epochs.inner_indices(sampler)
    if listed and not with_replacement and isinstance(listed[0], int) and len(set(listed)) == len(listed):
        picked = [*(picked or []), len(listed), sum(listed)]
    plain = type(loader.batch_sampler).__name__ in ("BatchSampler", "NoneType")
    whole = type(loader.sampler).__name__ in ("RandomSampler", "SequentialSampler")
    return Split(
        _contents(dataset),
        _contents(base),
        None if picked is None else text_hash(repr(picked)),
        sampler.num_replicas if sampler is not None else 0,
        sampler.seed if sampler is not None and sampler.shuffle else None,
        with_replacement or _oversamples(dataset),
        plain and whole and len(dataset) == len(base),
        epochs.reordered_sampler(loader),
    )
