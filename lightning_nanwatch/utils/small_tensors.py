"""Joins many small tensors into a few, since an op on a small tensor costs far more than copying its values."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.compat.autograd import without_gradients
from lightning_nanwatch.utils.tensors import is_plain

_SMALL = 2048  # A tensor of at most this many values is joined with the others of its kind.
_MOST_PLANS = 20  # A list that keeps changing is left as it is after this many plans.


class SmallTensors:
    """Call it at each step with the same kinds of tensor in the same order, and it runs no Python for each tensor.

    The result holds every value once, whatever it is given. Only the speed depends on the list staying alike.

    >>> [each.tolist() for each in SmallTensors()([torch.ones(1), torch.ones(1, 1), torch.zeros(2)])]
    [[[1.0]], [1.0, 0.0, 0.0]]
    """

    def __init__(self) -> None:
        self._length = -1
        self._plans = 0
        self._others: list[int] = []
        self._groups: list[tuple[Callable[..., Tensor], Callable[..., Any], int]] = []

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(tensors) != self._length:
            if self._plans >= _MOST_PLANS:
                return tensors
            self._plan(tensors)
        try:
            return without_gradients(self._join, tensors)
        except RuntimeError:  # The shapes or devices have changed.
            self._length = -1
            return tensors

    def _join(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        joined = list(map(tensors.__getitem__, self._others))
        for join, pick, size in self._groups:
            joined.append(join(pick(tensors)))
            if joined[-1].numel() != size:
                self._length = -1
        return joined

    def _plan(self, tensors: Sequence[Tensor]) -> None:
        kinds: dict[object, list[int]] = {}
        for index, each in enumerate(tensors):
            is_small = is_plain(each) and each.numel() <= _SMALL
            kind = (each.device, each.dtype, each.ndim, each.shape[1:]) if is_small else index
            kinds.setdefault(kind, []).append(index)
        self._length = len(tensors)
        self._plans += 1
        self._others = [group[0] for group in kinds.values() if len(group) == 1]
        self._groups = []
        for group in (each for each in kinds.values() if len(each) > 1):
            join = torch.cat if tensors[group[0]].ndim else torch.stack
            self._groups.append((join, itemgetter(*group), sum(tensors[index].numel() for index in group)))
