"""Finds the op at which the values of a spike first become large."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from lightning_nanwatch.replay.replay_mode import Op
from lightning_nanwatch.replay.sites import Site
from lightning_nanwatch.replay.tracer import op_name
from lightning_nanwatch.utils.tensors import dense, has_values

_LEAST = 3.0  # Values that grow by a smaller factor show nothing.
_ONLY_COPIES = ("to_copy", "clone", "copy", "detach", "cat", "stack")


@dataclass(frozen=True)
class Place:
    op: str
    site: Site
    backward: bool


def _largest(tensors: Iterable[Tensor]) -> float:
    values = (dense(each) for each in tensors if has_values(each) and each.numel() and not each.is_complex())
    return max((float(each.float().nan_to_num(0, 0, 0).abs().max()) for each in values), default=0.0)


class Magnitudes:
    """The largest input and output at each place of a rerun, in the order in which the places first ran."""

    def __init__(self) -> None:
        self.inputs: dict[Place, float] = {}
        self.outputs: dict[Place, float] = {}

    def observe(self, op: Op, site: Site) -> None:
        if site.file and op.outputs and op.name.strip("_") not in _ONLY_COPIES:
            place = Place(op_name(op), site, op.backward_of is not None)
            self.inputs[place] = max(self.inputs.get(place, 0.0), _largest(op.inputs))
            self.outputs[place] = max(self.outputs.get(place, 0.0), _largest(op.outputs))


def first_growth(spiked: Magnitudes, calm: Magnitudes | None) -> tuple[Place, str] | None:
    """Return the place with its figures.

    Args:
        calm: The same step without the guilty samples. Failing that, each op's output is held against its inputs.
    """
    usual = spiked.inputs if calm is None else calm.outputs
    ratios = {place: size / usual[place] for place, size in spiked.outputs.items() if usual.get(place)}
    highest = max(ratios.values(), default=0.0)
    if highest < _LEAST:
        return None
    enough = highest if calm is None else max(_LEAST, math.pow(highest, 1 / 3))  # A loss may square the values.
    place = next(place for place, ratio in ratios.items() if ratio >= enough)
    against = "in its inputs" if calm is None else "without that data"
    return place, f"it gives values up to {spiked.outputs[place]:.3g}, against {usual[place]:.3g} {against}"
