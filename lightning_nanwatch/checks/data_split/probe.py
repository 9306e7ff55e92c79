"""Loads a few records in a forked copy of this process, to see what they hold and whether loading them is random."""

import os
import random
import sys
import time
from collections.abc import Sized
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils import worker

from lightning_nanwatch.utils.batches import leaves
from lightning_nanwatch.utils.fingerprint import text_hash
from lightning_nanwatch.utils.forked import Forked
from lightning_nanwatch.utils.random_state import RandomState
from lightning_nanwatch.utils.tensors import is_float

_RECORDS, _SECONDS = 12, 20
_MOST_FIELDS = 32


@dataclass(frozen=True)
class Probe:
    length: int
    #: This has a summary of each field at each index. Fields that change from one loading to the next are left out.
    fields: dict[str, dict[int, Any]]
    #: These are hashes of the generators that loading has drawn from, and of what it drew. Two ranks that have one in
    #: common make the same augmentations.
    draws: set[int]


class Array(NamedTuple):
    """A few numbers that stand for an array."""

    size: int
    is_float: bool
    total: float
    weighted: float


def start_probe(loaders: dict[str, Any], seeds: dict[str, int | None]) -> Forked[dict[str, Probe]] | None:
    """Probe the loaders whose datasets have an index and a length. ``seeds`` are those of their workers."""
    fit = {
        path: each
        for path, each in loaders.items()
        if isinstance(each, DataLoader)
        and isinstance(each.dataset, Sized)
        and not isinstance(each.dataset, IterableDataset)
    }
    if not fit or sys.platform != "linux":
        return None
    return Forked(
        lambda: {path: _probe(loader, seeds[path], _SECONDS / 2 / len(fit)) for path, loader in fit.items()}, _SECONDS
    )


def _summary(leaf: Any) -> Any:
    """A whole number or a text as it is, and a few numbers in place of an array."""
    if isinstance(leaf, (str, os.PathLike)):
        return os.path.basename(leaf)[-80:]  # Nodes may mount the same files in different places.
    with suppress(TypeError, ValueError, RuntimeError):
        values = torch.as_tensor(leaf if isinstance(leaf, Tensor) else np.array(leaf))
        if values.numel() == 1 and not is_float(values):
            return int(values)
        flat = values.detach().flatten()[:: values.numel() // 65536 + 1].double().nan_to_num(0, 0, 0)
        weights = torch.arange(len(flat)).cos().abs()
        return Array(values.numel(), is_float(values), float(flat.abs().sum()), float((flat.abs() * weights).sum()))
    return None


def _become_worker(loader: DataLoader, seed: int) -> None:
    """Seed this process as torch seeds a loader's first worker."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    info = SimpleNamespace(id=0, num_workers=loader.num_workers, seed=seed, dataset=loader.dataset)
    vars(worker)["_worker_info"] = info
    if loader.worker_init_fn is not None:
        loader.worker_init_fn(0)


def _load(loader: DataLoader, index: int) -> dict[str, Any]:
    record = loader.dataset[index]
    fields = {path: _summary(leaf) for path, leaf in leaves(record)[:_MOST_FIELDS]}
    with suppress(Exception):  # It may draw random numbers too, and may need a whole batch.
        loader.collate_fn([record, record] if loader.batch_sampler is not None else record)
    return fields


def _probe(loader: DataLoader, seed: int | None, seconds: float) -> Probe:
    if seed is not None:
        _become_worker(loader, seed)
    length, deadline = len(loader.dataset), time.monotonic() + seconds  # type: ignore[arg-type]
    before, indices = (
        RandomState.take(cpu := torch.device("cpu")),
        random.Random(0).sample(range(length), min(_RECORDS, length)),
    )
    loads = {index: (_load(loader, index), _load(loader, index)) for index in indices if time.monotonic() < deadline}
    changing = {path for first, second in loads.values() for path in first if first[path] != second.get(path)}
    fields: dict[str, dict[int, Any]] = {}
    for index, (first, _) in loads.items():
        for path in (path for path in first if path not in changing):
            fields.setdefault(path, {})[index] = first[path]
    drawn = [text_hash(repr([each.get(path) for pair in loads.values() for each in pair])) for path in changing]
    return Probe(length, fields, set() if seed is None else {*before.hashes_of_used(cpu), *drawn})
