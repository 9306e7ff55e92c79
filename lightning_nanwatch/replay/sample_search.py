"""Which samples of a batch make it fail. A sample is named only if the batch passes without it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_nanwatch.replay.replayer import Case
from lightning_nanwatch.utils.batches import leaves, map_leaves
from lightning_nanwatch.utils.tensors import nonfinite_kinds

#: Reruns the batch with only these positions: True if it fails as before, False if it passes, else None.
Trial = Callable[[list[int]], bool | None]

BUDGET = 22


def _as_tensor(leaf: Any) -> Tensor | None:
    """Floats also come as NumPy arrays, as Python numbers and as lists of those."""
    if isinstance(leaf, (np.ndarray, np.floating, float, list, tuple)):
        with suppress(ValueError, TypeError):
            if (values := np.array(leaf)).dtype.kind in "fc":
                return torch.from_numpy(values)
    return leaf if isinstance(leaf, Tensor) else None


def nonfinite_parts(batch: Any) -> dict[str, str]:
    """The kind of non-finite value in each part that has one, by path."""
    return nonfinite_kinds((path, _as_tensor(leaf)) for path, leaf in leaves(batch))


def cleaned(case: Case, paths: Sequence[str]) -> Case:
    """With each non-finite value in these parts replaced by a typical one."""

    def clean(path: str, leaf: Any) -> Any:
        if path not in paths or (tensor := _as_tensor(leaf)) is None or tensor.is_sparse:
            return leaf
        finite = tensor.isfinite()
        tensor = tensor.where(finite, tensor[finite].median() if finite.any() and not tensor.is_complex() else 1.0)
        if isinstance(leaf, (Tensor, np.ndarray)):
            return tensor if isinstance(leaf, Tensor) else tensor.numpy()
        return type(leaf)(tensor.tolist())

    return replace(case, batch=map_leaves(case.batch, clean))


def holders(case: Case, paths: Sequence[str]) -> list[int]:
    """The positions whose own share of these parts is not finite."""
    others = [path for path in nonfinite_parts(case.batch) if path not in paths or not path.startswith(case.part)]
    case = cleaned(case, others)

    def spoiled(positions: list[int]) -> bool:
        return bool(nonfinite_parts(case.cut(positions)))

    return [] if spoiled([]) else [position for position in range(case.size) if spoiled([position])]


class _Spent(Exception):
    pass


def search(size: int, trial: Trial, hint: Sequence[int] = (), budget: int = BUDGET) -> list[int]:
    """The guilty positions, or none if the failure is not tied to a few samples. Tries ``hint`` first.

    >>> search(256, lambda kept: bool({17, 200} & set(kept)))
    [17, 200]
    """
    remaining = iter(range(budget))

    def fails(kept: list[int]) -> bool | None:
        if next(remaining, None) is None:
            raise _Spent
        return trial(kept)

    def without(guilty: Sequence[int]) -> list[int]:
        return sorted(set(range(size)) - set(guilty))

    try:
        if 0 < len(hint) < size and fails(without(hint)) is False:
            return _narrow(sorted(hint), lambda some: trial(sorted([*without(hint), *some])), budget - 1)
        guilty: list[int] = []
        while len(rest := without(guilty)) > 1 and (found := _bisect(rest, fails)) is not None:
            guilty.append(found)
            if (verdict := fails(rest := without(guilty))) is False:
                return sorted(guilty)
            if verdict is None or (len(guilty) == 1 and fails(rest[-1:]) and fails([rest[len(rest) // 2]])):
                break  # it seems that any sample will do
    except _Spent:
        pass
    return []


def _narrow(suspects: list[int], trial: Trial, budget: int) -> list[int]:
    """The batch passes without all of these. Some may be harmless, such as rows with NaN for "no label"."""
    if len(suspects) <= 6:
        return [each for each in suspects if len(suspects) > 1 and trial([each])] or suspects
    found = search(len(suspects), lambda kept: trial([suspects[index] for index in kept]), budget=budget)
    return [suspects[index] for index in found] or suspects


def _bisect(everyone: list[int], fails: Trial) -> int | None:
    positions = last_few = everyone
    shown: bool | None = False
    while len(positions) > 1:
        last_few = positions if len(last_few) > 3 else last_few
        half = len(positions) // 2
        shown = fails(positions[:half])
        positions = positions[:half] if shown else positions[half:]
    if shown or (alone := fails(positions)):
        return positions[0]
    # Some samples fail only in company, as one huge value does in a variance.
    others = ((each, [other for other in everyone if other != each]) for each in last_few if alone is False)
    return next((each for each, kept in others if fails(kept) is False), None)
