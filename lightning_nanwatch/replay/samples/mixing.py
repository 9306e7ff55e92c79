"""Finds the samples that a ``collate_fn`` has mixed or packed into one row of a batch."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_nanwatch.utils.batches import copied, map_leaves, map_tensors, select, tensors_of
from lightning_nanwatch.utils.tensors import is_float

_MOST_SOURCES = 16  # A row that depends on more samples than this is taken to depend on the whole batch.


def _nudged(item: Any) -> Any:
    """A sample of the same shape with other values."""

    def nudge(_: str, leaf: Any) -> Any:
        if isinstance(leaf, (Tensor, np.ndarray)):
            return leaf * 0.5 + 0.25 if torch.as_tensor(leaf).is_floating_point() else leaf // 2
        return [each // 2 for each in leaf] if isinstance(leaf, list) and all(type(e) is int for e in leaf) else leaf

    return map_leaves(item, nudge)


def mixed_into(collate: Callable[[list[Any]], Any], items: list[Any], position: int, size: int) -> list[int] | None:
    """The places in ``items`` on which this row depends, or None if those change with the random state.

    It collates the samples again with some of them changed, and sees whether the row changes.
    """
    # A NaN would hide every change to the row that holds it.
    items = [map_tensors(item, lambda _, t: t.nan_to_num(0.5, 0.5, 0.5) if is_float(t) else t) for item in items]

    def row(seed: int, changed: range) -> list[Tensor]:
        for seed_with in (torch.default_generator.manual_seed, np.random.seed, random.seed):
            seed_with(seed)
        batch = collate([copied(_nudged(each) if at in changed else each) for at, each in enumerate(items)])
        return [tensor for _, tensor in tensors_of(select(batch, [position], size))]

    def sources(seed: int) -> list[int]:
        usual = row(seed, range(0))
        pending = [range(len(items))]
        found = list[int]()
        while pending and len(found) <= _MOST_SOURCES:
            places = pending.pop()
            if not all(map(torch.equal, usual, row(seed, places))):
                found += places if len(places) == 1 else ()
                pending += [places[len(places) // 2 :], places[: len(places) // 2]] if len(places) > 1 else ()
        return found if len(found) <= _MOST_SOURCES else []

    first = sources(0)
    return first if not first or all(sources(seed) == first for seed in (1, 2)) else None


def blended_into(row: Any, alone: list[Any]) -> list[int]:
    """The one or two samples whose blend is nearest to this row, for where they were paired at random."""
    floats = [(number, tensor) for number, (_, tensor) in enumerate(tensors_of(row)) if is_float(tensor)]
    number, target = max(floats, key=lambda each: each[1].numel())
    basis = torch.stack([tensors_of(each)[number][1].flatten().double() for each in alone], 1)
    target = target.flatten().double()
    if not target.isfinite().all():
        return basis.isfinite().all(0).logical_not().nonzero().flatten().tolist()[:4]
    basis = basis.where(basis.isfinite().all(0), 0)
    lengths = basis.norm(dim=0).clamp(min=1e-30)
    shares = torch.linalg.lstsq(basis / lengths, target[:, None], driver="gelsd").solution[:, 0]
    best = shares.abs().topk(min(2, len(shares))).indices
    is_near = ((basis / lengths)[:, best] @ shares[best] - target).norm() < 0.5 * target.norm()
    return sorted(best.tolist()) if is_near else []
