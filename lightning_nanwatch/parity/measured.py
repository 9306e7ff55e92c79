"""What one step gave on one rank."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_nanwatch.utils.batches import UnreadableBatchError, tensors_of
from lightning_nanwatch.utils.tensors import dense

_MOST_VALUES = 2**27  # All ranks together keep at most this many activation values.


@dataclass
class Measured:
    """``activations`` holds the outputs of each call of a module, in order of completion."""

    loss: float | None = None  # This is the sum over the step's backward passes.
    first_loss: float | None = None
    gradients: dict[str, Tensor] = field(default_factory=dict)
    norms: dict[str, float] = field(default_factory=dict)  # These show whether the ranks have the same gradients.
    activations: dict[tuple[str, int, int], Tensor] = field(default_factory=dict)
    unsynced: list[str] = field(default_factory=list)
    uncontrolled: set[str] = field(default_factory=set)
    gathered: bool = False
    reduced: bool = False  # A tensor that takes a gradient has been all-reduced in place.
    noise_shapes: set[tuple[int, ...]] = field(default_factory=set)
    epsilon: float = 0.0  # The machine epsilon of the least precise activation.


class Outputs:
    """Keeps the outputs of modules in a ``Measured``."""

    def __init__(self, measured: Measured, world_size: int) -> None:
        self._measured = measured
        self.restart(world_size)

    def restart(self, world_size: int) -> None:
        self._measured.activations = {}
        self._calls: Counter[str] = Counter()
        self._room = _MOST_VALUES // world_size

    def keep(self, name: str, output: object) -> None:
        measured = self._measured
        self._calls[name] += 1
        # An output may contain itself, and under transforms such as vmap a tensor has no values to read.
        with suppress(UnreadableBatchError, RuntimeError):
            for index, (_, leaf) in enumerate(tensors_of(output)):
                if leaf.is_floating_point():
                    measured.epsilon = max(measured.epsilon, torch.finfo(leaf.dtype).eps)
                if leaf.is_floating_point() and leaf.ndim and leaf.numel() <= self._room:
                    values = dense(leaf).to("cpu", torch.float32, copy=True)
                    measured.activations[name, self._calls[name], index] = torch.from_numpy(values.numpy())
                    self._room -= leaf.numel()
