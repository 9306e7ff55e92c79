"""Finds the samples that stand out in a batch or in a step's outputs, by looking. None of the user's code runs."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_nanwatch.replay.replayer import Case
from lightning_nanwatch.replay.sample_search import as_tensor, nonfinite_parts, nonfinite_positions
from lightning_nanwatch.utils.batches import leaves
from lightning_nanwatch.utils.tensors import dense, has_values

_FAR = 10.0  # A wild value is this many times as large as any of the other samples.
_FAR_AMONG_FEW = 100.0  # Two or three ordinary values can be ten times apart.
_IGNORE_INDEX = -100


@dataclass(frozen=True)
class Sighting:
    """Samples that stand out, and the part of the batch or of the output in which they do."""

    positions: list[int]
    path: str
    value: float
    words: str
    ratio: float = np.inf
    rest_varies: bool = True  # The other samples hold more than one or two distinct values there.
    rivals: tuple[int, ...] = ()  # These other samples stand out in other parts, and the step may read any of them.


def nonfinite_samples(case: Case) -> Sighting | None:
    """The samples that hold a NaN or an Inf. A part in which most samples do, as with "no label", shows nothing."""
    for path, kind in nonfinite_parts(case.batch).items():
        with suppress(Exception):  # A batch may be of a class that cannot be cut.
            positions = [] if kind == "-Inf" else nonfinite_positions(case, [path])
            if 0 < len(positions) <= max(1, case.size // 2):
                return Sighting(positions, path, np.nan, f"batch{path} holds {kind}")
    return None


def wild_samples(case: Case, output: Any = None) -> Sighting | None:
    """The few samples with a value far outside the rest of the batch, or else of the step's ``output``."""
    for name, holder in (("batch", case.batch), ("output", output)):
        with suppress(Exception):  # A batch may be of a class that cannot be cut.
            found = [_wild_in(name, path, values) for path, values in _peaks(replace(case, batch=holder)).items()]
            if sightings := [each for each in found if each is not None]:
                wildest = max(sightings, key=lambda each: each.ratio)
                rivals = {position for each in sightings for position in each.positions} - set(wildest.positions)
                return replace(wildest, rivals=tuple(sorted(rivals)))
    return None


def _peaks(case: Case) -> dict[str, np.ndarray]:
    """For each numeric part that all samples have, each sample's finite value that is furthest from zero."""
    extremes: dict[str, list[Tensor]] = {}
    for position in range(case.size):
        for path, leaf in leaves(case.cut([position])):
            tensor = as_tensor(leaf)
            if tensor is not None and has_values(tensor) and not tensor.is_complex():
                extremes.setdefault(path, []).append(_extremes(dense(tensor)))
    pairs = {path: torch.stack(each).cpu().numpy() for path, each in extremes.items() if len(each) == case.size}
    return {path: np.where(-each[:, 0] > each[:, 1], each[:, 0], each[:, 1]) for path, each in pairs.items()}


def _extremes(tensor: Tensor) -> Tensor:
    values = tensor.float().nan_to_num(0, 0, 0)
    if not tensor.is_floating_point():
        values = values.masked_fill(values == _IGNORE_INDEX, 0)
    return torch.stack(values.aminmax()) if values.numel() else values.new_zeros(2)


def _wild_in(name: str, path: str, peaks: np.ndarray) -> Sighting | None:
    """Look for a wide gap below the largest quarter of the samples.

    >>> _wild_in("batch", "[1]", np.array([2.0, -999, 1, 0])).words
    'batch[1] holds -999, and no other sample goes beyond a size of 2'
    """
    order = np.argsort(-np.abs(peaks))[: max(1, len(peaks) // 4) + 1]
    sizes = np.abs(peaks[order]).astype(float)
    ratios = sizes[:-1] / np.where(sizes[1:] > 0, sizes[1:], 1)
    gaps = np.flatnonzero(ratios > (_FAR if len(peaks) >= 4 else _FAR_AMONG_FEW))
    if not len(gaps):
        return None
    positions = sorted(order[: gaps[-1] + 1].tolist())
    rest = np.delete(peaks, positions)
    value = float(peaks[order[0]])
    words = f"{name}{path} holds {value:.8g}, and no other sample goes beyond a size of {np.abs(rest).max():.4g}"
    return Sighting(positions, f"{name}{path}", value, words, float(ratios[gaps[-1]]), len(np.unique(rest)) > 2)
