"""Finds the first op at which two devices give different values for one step.

Each device runs the whole step, and each op leaves a sketch of its result. Ops are matched by their place in the user's
code, since two kinds of device may split a layer into different ops.
"""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_nanwatch.replay.growth import Place
from lightning_nanwatch.replay.replay_mode import NARROW, Op
from lightning_nanwatch.replay.sites import Site
from lightning_nanwatch.replay.tracer import op_name
from lightning_nanwatch.utils.tensors import dense, has_values, is_float

_LENGTH = 127  # This is a prime, so that no layer's shape lines up with it.
#: Healthy devices may differ by these shares of a result. Some round float32 to 11 bits in a matmul.
_WIDE_ROUNDING = 0.005
_NARROW_ROUNDING = 0.05
_CANCELLED = 0.01  # A result that is this much smaller than its inputs may be mostly rounding.


def _sketch(tensor: Tensor) -> Tensor:
    """Sums of the finite values, which differ by about as much as the values do, and then how many are not finite."""
    values = dense(tensor).cpu()
    flat = (torch.view_as_real(values) if values.is_complex() else values).double().reshape(-1)
    finite = flat.nan_to_num(0, 0, 0)
    signs = torch.randint(2, (-(-len(flat) // _LENGTH), 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    rows = torch.nn.functional.pad(finite, (0, -len(flat) % _LENGTH)).view(-1, _LENGTH)
    return torch.cat([(rows * signs).sum(0), (finite != flat).sum()[None]])


def _floats(tensors: list[Tensor]) -> list[Tensor]:
    return [each for each in tensors if is_float(each) and has_values(each) and each.numel()]


@dataclass(frozen=True)
class _Outcome:
    shape: torch.Size
    sketch: Tensor
    input_norm: float
    rounding: float
    draws: bool


class OpRecord:
    """What each op of a rerun gave, by its place and by how many ops have run there before."""

    def __init__(self) -> None:
        self.outcomes: dict[tuple[Place, int], _Outcome] = {}
        self._counts: Counter[Place] = Counter()
        self._rounding = _WIDE_ROUNDING

    def observe(self, op: Op, site: Site) -> None:
        outputs = _floats(op.outputs)
        if not outputs or op.name.strip("_") in ("to_copy", "lift_fresh"):
            return
        if outputs[0].dtype in NARROW:
            self._rounding = _NARROW_ROUNDING
        place = Place(op_name(op), site, op.backward_of is not None)
        self._counts[place] += 1
        norm = max((float(_sketch(each)[:-1].norm()) for each in _floats(op.inputs)), default=0.0)
        outcome = _Outcome(outputs[0].shape, _sketch(outputs[0]), norm, self._rounding, op.draws)
        self.outcomes[place, self._counts[place]] = outcome


@dataclass(frozen=True)
class Difference:
    place: Place
    share: float  # The results differ by this share of their size. It is infinite if only one holds a NaN or an Inf.
    only_on: int | None = None  # Only the first or the second device has run this op. The next one shows the share.
    is_random: bool = False


def first_difference(first: OpRecord, second: OpRecord) -> Difference | None:
    records = (first.outcomes, second.outcomes)
    shared = {key for key in records[0].keys() & records[1].keys() if records[0][key].shape == records[1][key].shape}
    for key in (each for each in records[0] if each in shared):
        if (share := _gap(records[0][key], records[1][key])) is None:
            continue
        for side, outcomes in enumerate(records):
            if lone := _lone_ops_before(key, list(outcomes), shared):
                draws = [each for each in lone if outcomes[each].draws]
                return Difference((draws or lone)[-1][0], share, side, is_random=bool(draws))
        return Difference(key[0], share, is_random=records[0][key].draws)
    return None


def _gap(first: _Outcome, second: _Outcome) -> float | None:
    """The share by which two results differ, or None if rounding explains it."""
    if first.sketch[-1] != second.sketch[-1]:
        return float("inf")
    gap = float((first.sketch - second.sketch).norm())
    size = max(float(first.sketch[:-1].norm()), float(second.sketch[:-1].norm()))
    is_rounding = gap <= max(first.rounding, second.rounding) * max(size, _CANCELLED * first.input_norm)
    return None if is_rounding else gap / size


def _lone_ops_before(
    key: tuple[Place, int], keys: list[tuple[Place, int]], shared: set[tuple[Place, int]]
) -> list[tuple[Place, int]]:
    """The ops that one device has run just before this one, and the other has not."""
    start = end = keys.index(key)
    while start and keys[start - 1] not in shared:
        start -= 1
    return keys[start:end]
