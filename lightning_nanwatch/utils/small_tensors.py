"""Measures a long list of tensors. An op on a small tensor costs far more than copying it, so those are joined."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.compat.autograd import without_gradients
from lightning_nanwatch.compat.tensors import wide_dtype
from lightning_nanwatch.utils.tensors import each_norm, is_plain

_SMALL = 2048  # A tensor of at most this many values may be joined with the others of its shape.
_LEAST_JOINED = 64
_MOST_PLANS = 20  # A list that keeps changing is left as it is after this many plans.


class SmallTensors:
    """Give it the same kinds of tensor in the same order at each step, and it runs no Python for each tensor.

    Every value is measured once, whatever it is given. Only the speed depends on the list staying alike.

    >>> norms, places = SmallTensors(torch.device("cpu")).norms([torch.ones(4), torch.zeros(2)])
    >>> norms.tolist(), places
    ([2.0, 0.0], [0, 1])
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._length = -1
        self._plans = 0
        self._others: list[int] = []
        self._joined: list[int] = []
        self._groups: list[tuple[Callable[..., Tensor], Callable[..., Any], tuple[int, int]]] = []

    def norms(self, tensors: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
        """Return a vector of norms, and the place in ``tensors`` that each belongs to."""
        if len(tensors) != self._length:
            self._plan(tensors)
        if self._groups:
            try:
                return without_gradients(self._with_joins, tensors)
            except RuntimeError:  # The shapes or devices have changed.
                self._length = -1
        return each_norm(tensors, self._device)

    def total(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.linalg.vector_norm(self.norms(tensors)[0])

    def _with_joins(self, tensors: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
        others, places = each_norm(list(map(tensors.__getitem__, self._others)), self._device)
        parts = [others]
        for join, pick, shape in self._groups:
            rows = join(pick(tensors)).reshape(shape)
            norms = torch.linalg.vector_norm(rows, dim=1, dtype=wide_dtype(rows.dtype))
            parts.append(norms.to(self._device, non_blocking=True))
        return torch.cat(parts), [*map(self._others.__getitem__, places), *self._joined]

    def _plan(self, tensors: Sequence[Tensor]) -> None:
        self._length = len(tensors)
        self._groups = []
        if len(tensors) < _LEAST_JOINED or self._plans >= _MOST_PLANS:
            return
        self._plans += 1
        kinds: dict[object, list[int]] = {}
        for index, each in enumerate(tensors):
            is_small = is_plain(each) and each.numel() <= _SMALL
            kinds.setdefault((each.device, each.dtype, each.shape) if is_small else index, []).append(index)
        groups = [each for each in kinds.values() if len(each) >= _LEAST_JOINED]
        self._joined = [index for group in groups for index in group]
        self._others = sorted(set(range(len(tensors))).difference(self._joined))
        for group in groups:
            first = tensors[group[0]]
            join = torch.cat if first.ndim else torch.stack
            self._groups.append((join, itemgetter(*group), (len(group), first.numel())))
