"""The parameters that each optimizer updates, and whether its last update left them finite."""

import math
from collections.abc import Iterator
from functools import partial, reduce
from itertools import chain, compress
from operator import attrgetter, is_not, itemgetter
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_nanwatch.utils.small_tensors import SmallTensors
from lightning_nanwatch.utils.tensors import (
    dense,
    has_values,
    is_float,
    is_readable,
    nonfinite_kinds,
    total_norm,
    with_lenient,
)

# With these, going through the parameters runs no Python for each one.
_PARAMETERS = itemgetter("params")
_GRADIENT = attrgetter("grad")
_IS_THERE = partial(is_not, None)


_BRACKETED = 32  # The weights are read before this many first updates too, and again after a rollback.


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return list(chain.from_iterable(map(_PARAMETERS, optimizer.param_groups)))


def state_holder(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer that holds the state, which for a ``ZeroRedundancyOptimizer`` is an inner one."""
    return getattr(optimizer, "optim", optimizer)


def gradients_of(parameters: list[Tensor]) -> list[Tensor]:
    return list(filter(_IS_THERE, map(_GRADIENT, parameters)))


def with_gradients(parameters: list[Tensor]) -> list[Tensor]:
    return list(compress(parameters, map(_IS_THERE, map(_GRADIENT, parameters))))


def _own_shard(parameter: Tensor) -> Tensor:
    """Under DeepSpeed's ZeRO-3, a parameter is an empty placeholder that carries this rank's shard."""
    shard = getattr(parameter, "ds_tensor", None)
    return parameter if shard is None else shard


class _Sorted(NamedTuple):
    """An optimizer's parameters, by whether they may hold infinities."""

    ids: list[int]
    strict: list[Tensor]
    lenient: list[Tensor]
    join: SmallTensors


class BrokenAt(NamedTuple):
    """The first update after which the weights were seen to be non-finite, although its gradients were finite."""

    step: int
    epoch: int
    batch_idx: int
    by_optimizer: bool  # This is False if other code since the update before may have done it.


class _Update(NamedTuple):
    """The norms of an optimizer's weights around its last update."""

    before: Tensor | None
    after: Tensor
    when: tuple[int, int, int] | None
    number: int


def _has_unusable_settings(optimizer: Optimizer) -> bool:
    """Whether a learning rate is not finite, or an epsilon is 0 in the dtype of its weights."""
    for group in optimizer.param_groups:
        epsilon = group.get("eps")
        dtypes = {each.dtype for each in group["params"]} if isinstance(epsilon, float) else set()
        if not math.isfinite(group.get("lr") or 0) or any(torch.tensor(epsilon, dtype=each) == 0 for each in dtypes):
            return True
    return False


class Weights:
    """Checks the parameters. One may hold infinities if it starts with -Inf, as a mask does, or is frozen with Inf."""

    def __init__(self, module: nn.Module, device: torch.device, optimizers_hold_them: bool) -> None:
        self._module = module
        self._device = device
        self._optimizers_hold_them = optimizers_hold_them
        self._sorted: WeakKeyDictionary[Optimizer, _Sorted] = WeakKeyDictionary()
        self._updates: WeakKeyDictionary[Optimizer, _Update] = WeakKeyDictionary()
        self._before: WeakKeyDictionary[Optimizer, Tensor] = WeakKeyDictionary()
        self.survey()

    def survey(self) -> None:
        """Note what the parameters hold as their training begins."""
        named = dict(self._module.named_parameters())
        found = nonfinite_kinds(self._named())
        self._lenient = {
            name for name, kind in found.items() if kind == "-Inf" or (kind == "Inf" and not named[name].requires_grad)
        }
        self._lenient_ids = {id(_own_shard(named[name])) for name in self._lenient}
        frozen = {name: each for name, each in self._named() if not each.requires_grad and has_values(each)}
        self._frozen_norms = {name: total_norm([each], self._device) for name, each in frozen.items() if is_float(each)}
        self._broken_at_start = bool(found.keys() - self._lenient)
        self._sorted.clear()

    def _named(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, _own_shard(parameter)) for name, parameter in self._module.named_parameters())

    def _count(self, optimizer: Optimizer) -> int:
        return self._updates[optimizer].number if optimizer in self._updates else 0

    def before_update(self, optimizer: Optimizer) -> None:
        """Measure the weights just before one of the first updates. Only that shows that an update has broken them."""
        if self._count(optimizer) < _BRACKETED:
            self._before[optimizer] = self._norm(optimizer)

    def updated(self, optimizer: Optimizer, when: tuple[int, int, int] | None) -> None:
        """Measure the weights straight after an update; ``when`` is None if its gradients were not finite."""
        before = self._before.pop(optimizer, None)
        self._updates[optimizer] = _Update(before, self._norm(optimizer), when, self._count(optimizer) + 1)

    def _norm(self, optimizer: Optimizer) -> Tensor:
        parameters = parameters_of(optimizer) if self._optimizers_hold_them else [each for _, each in self._named()]
        key = list(map(id, parameters))
        if (found := self._sorted.get(optimizer)) is None or found.ids != key:
            floats = [p for p in parameters if is_float(p) and has_values(p)]
            strict = [p for p in floats if id(p) not in self._lenient_ids]
            lenient = [p for p in floats if id(p) in self._lenient_ids]
            self._sorted[optimizer] = found = _Sorted(key, strict, lenient, SmallTensors(self._device))
        return with_lenient(found.join.total(found.strict), found.lenient)

    def forget_update(self) -> None:
        self._updates.clear()

    def measure(self) -> Tensor | float:
        """Return a number that is not finite if the weights may be damaged."""
        if norms := [update.after for update in self._updates.values()]:
            return reduce(torch.add, norms)
        return float("nan") if self._broken_at_start else 0.0

    def damage(self) -> dict[str, str]:
        return nonfinite_kinds(self._named(), self._lenient)

    def broken_at(self) -> BrokenAt | None:
        """The last update, if it may be what broke the weights."""
        for optimizer, (before, after, when, _) in () if self._broken_at_start else self._updates.items():
            was_finite = before is None or before.isfinite()
            if when is not None and was_finite and not after.isfinite():
                return BrokenAt(*when, by_optimizer=before is not None or _has_unusable_settings(optimizer))
        return None

    def untouched(self) -> set[str]:
        """The frozen parameters that are as they were at the start. A momentum encoder is frozen, but not untouched."""
        now = {name: total_norm([p], self._device) for name, p in self._named() if name in self._frozen_norms}
        return {name for name, norm in now.items() if torch.equal(norm, self._frozen_norms[name])}

    def largest(self) -> float:
        learning = [p for name, p in self._module.named_parameters() if p.requires_grad and name not in self._lenient]
        own = (dense(each) for each in learning if has_values(each))  # A rank's shard may be empty.
        return max((float(each.abs().max()) for each in own if each.numel()), default=0.0)

    def unreadable(self) -> list[str]:
        """The parameters that train, and that the checks must leave out."""
        learning = ((name, each) for name, each in self._module.named_parameters() if each.requires_grad)
        return [name for name, each in learning if not (each.is_meta or is_lazy(each) or is_readable(each))]
