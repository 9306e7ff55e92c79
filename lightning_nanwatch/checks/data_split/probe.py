"""Loads a few records in a forked copy of this process, to see what they hold and whether loading them is random."""

import os
import random
import sys
import time
from collections.abc import Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from lightning_nanwatch.utils.batches import leaves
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
    is_random: bool  # Loading draws from the global generators.


def start_probe(loaders: dict[str, Any]) -> Forked[dict[str, Probe]] | None:
    """Probe the loaders whose datasets have an index and a length."""
    fit = {
        path: each
        for path, each in loaders.items()
        if isinstance(each, DataLoader)
        and isinstance(each.dataset, Sized)
        and not isinstance(each.dataset, IterableDataset)
    }
    if not fit or sys.platform != "linux":
        return None
    return Forked(lambda: {path: _probe(loader, _SECONDS / 2 / len(fit)) for path, loader in fit.items()}, _SECONDS)


def _summary(leaf: Any) -> Any:
    """A whole number or a text as it is, and a few numbers in place of an array."""
    if isinstance(leaf, (str, os.PathLike)):
        return os.path.basename(leaf)[-80:]  # Nodes may mount the same files in different places.
    with suppress(TypeError, ValueError, RuntimeError):
        values = torch.as_tensor(leaf if isinstance(leaf, Tensor) else np.array(leaf))
        if values.numel() == 1 and not is_float(values):
            return int(values)
        flat = values.detach().flatten()[:: values.numel() // 65536 + 1].double().nan_to_num(0, 0, 0)
        return (
            float(flat.numel()),
            float(flat.abs().sum()),
            float((flat.abs() * torch.arange(len(flat)).cos().abs()).sum()),
        )
    return None


def _load(loader: DataLoader, index: int, seed: int) -> tuple[dict[str, Any], bool]:
    for seed_with in (torch.default_generator.manual_seed, np.random.seed, random.seed):
        seed_with(seed)
    before, record = RandomState.take(cpu := torch.device("cpu")), loader.dataset[index]
    fields = {path: _summary(leaf) for path, leaf in leaves(record)[:_MOST_FIELDS]}
    with suppress(Exception):  # A function that mixes samples may need a whole batch.
        loader.collate_fn([record, record] if loader.batch_sampler is not None else record)
    return fields, bool(before.hashes_of_used(cpu))


def _probe(loader: DataLoader, seconds: float) -> Probe:
    length, deadline = len(loader.dataset), time.monotonic() + seconds  # type: ignore[arg-type]
    fields: dict[str, dict[int, Any]] = {}
    changing, is_random = set(), False
    for count, index in enumerate(random.Random(0).sample(range(length), min(_RECORDS, length))):
        if time.monotonic() < deadline:
            (first, drew), (second, _) = (_load(loader, index, 2 * count + each) for each in (0, 1))
            is_random |= drew
            changing |= {path for path in first if first[path] != second.get(path)}
            for path, summary in first.items():
                fields.setdefault(path, {})[index] = summary
    return Probe(length, {path: values for path, values in fields.items() if path not in changing}, is_random)
