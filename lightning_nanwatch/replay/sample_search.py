"""Finds the samples that make a batch fail. The search returns samples only if the batch passes without them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_nanwatch.replay.replayer import Case
from lightning_nanwatch.utils.batches import leaves, map_leaves, tensors_of
from lightning_nanwatch.utils.tensors import nonfinite_kinds

#: Reruns the batch with only these positions: True if it fails as before, False if it passes, else None.
Trial = Callable[[list[int]], bool | None]

BUDGET = 22
_MOST_FOUND = 16


def as_tensor(leaf: object) -> Tensor | None:
    """View a leaf as a tensor, if it is one or holds floats as a NumPy array, a Python number or a list."""
    if isinstance(leaf, (np.ndarray, np.floating, float, list, tuple)):
        with suppress(ValueError, TypeError):
            if (values := np.array(leaf)).dtype.kind in "fc":
                return torch.from_numpy(values)
    return leaf if isinstance(leaf, Tensor) else None


def nonfinite_parts(batch: Any) -> dict[str, str]:
    """The kind of non-finite value in each part that has one, by path."""
    return nonfinite_kinds((path, as_tensor(leaf)) for path, leaf in leaves(batch))


def cleaned(case: Case, paths: Sequence[str]) -> Case:
    """A copy of the case in which each non-finite value under ``paths`` is replaced by a typical one."""

    def clean(path: str, leaf: Any) -> Any:
        if path not in paths or (tensor := as_tensor(leaf)) is None or tensor.is_sparse:
            return leaf
        finite = tensor.isfinite()
        tensor = tensor.where(finite, tensor[finite].median() if finite.any() and not tensor.is_complex() else 1.0)
        if isinstance(leaf, (Tensor, np.ndarray)):
            return tensor if isinstance(leaf, Tensor) else tensor.numpy()
        return type(leaf)(tensor.tolist())

    return replace(case, batch=map_leaves(case.batch, clean))


def nonfinite_positions(case: Case, paths: Sequence[str]) -> list[int]:
    """The positions of the samples that hold a non-finite value under ``paths``."""
    others = [path for path in nonfinite_parts(case.batch) if path not in paths or not path.startswith(case.part)]
    case = cleaned(case, others)

    def has_nonfinite(positions: list[int]) -> bool:
        return bool(nonfinite_parts(case.cut(positions)))

    return [] if has_nonfinite([]) else [position for position in range(case.size) if has_nonfinite([position])]


def odd_value(case: Case, positions: list[int]) -> str | None:
    """Describe a value of these samples that lies outside the range of the other samples, if one clearly does."""
    rest = [each for each in range(case.size) if each not in positions]
    found = []
    with suppress(Exception):  # The batch may be of a class that cannot be cut, and a part may be empty.
        others = dict(tensors_of(case.cut(rest)))
        for path, own in tensors_of(case.cut(positions)):
            if path in others and own.numel() and others[path].numel() and own.dtype != torch.bool:
                low = others[path].min().item()
                high = others[path].max().item()
                value = max(own.min().item(), own.max().item(), key=lambda each: max(low - each, each - high))
                excess = max(low - value, value - high) / (max(abs(low), abs(high)) or 1)
                if excess > (9 if own.is_floating_point() else 0):
                    text = f"batch{path} holds {value:.8g}, and the other samples hold {low:.4g} to {high:.4g}"
                    found.append((excess, text))
    return max(found)[1] if found else None


class _OutOfTrials(Exception):
    pass


def search(size: int, trial: Trial, hint: Sequence[int] = (), budget: int = BUDGET) -> list[int]:
    """Return the failing positions, or none if the failure is not tied to a few samples. ``hint`` is tried first.

    >>> search(256, lambda kept: bool({17, 200} & set(kept)))
    [17, 200]
    """

    def fails(kept: list[int]) -> bool | None:
        nonlocal budget
        if (budget := budget - 1) < 0:
            raise _OutOfTrials
        return trial(kept)

    def without(failing: Sequence[int]) -> list[int]:
        return sorted(set(range(size)) - set(failing))

    try:
        if 0 < len(hint) < size and fails(without(hint)) is False:
            return _narrow(sorted(hint), lambda some: trial(sorted([*without(hint), *some])), budget)
        failing: list[int] = []
        while len(rest := without(failing)) > 1 and (found := _bisect(rest, fails)) is not None:
            failing.append(found)
            if (verdict := fails(rest := without(failing))) is False:
                # A small batch can fail for other reasons, so each sample must also make the passing batch fail.
                needed = [each for each in failing if len(failing) == 1 or trial(sorted([*rest, each])) is not False]
                return sorted(needed or failing)
            if verdict is None:
                break
            if len(failing) == 1 and all(fails([rest[place]]) for place in (-1, len(rest) // 2, 0)):
                break  # The batch seems to fail with any sample.
            budget += size.bit_length() + 2 if len(failing) < _MOST_FOUND else 0  # This pays for finding one more.
    except _OutOfTrials:
        pass
    return []


def _narrow(candidates: list[int], trial: Trial, budget: int) -> list[int]:
    """Drop the harmless candidates, such as rows with NaN for "no label". The batch passes without all of them."""
    if len(candidates) <= 6:
        return [each for each in candidates if len(candidates) > 1 and trial([each])] or candidates
    found = search(len(candidates), lambda kept: trial([candidates[index] for index in kept]), budget=budget)
    return [candidates[index] for index in found] or candidates


def _bisect(candidates: list[int], fails: Trial) -> int | None:
    positions = last_few = candidates
    shown: bool | None = False
    while len(positions) > 1:
        last_few = positions if len(last_few) > 3 else last_few
        half = len(positions) // 2
        shown = fails(positions[:half])
        positions = positions[:half] if shown else positions[half:]
    if shown or (alone := fails(positions)):
        return positions[0]
    # Some samples fail only together with others, as one huge value does in a variance.
    others = ((each, [other for other in candidates if other != each]) for each in last_few if alone is False)
    return next((each for each, kept in others if fails(kept) is False), None)
