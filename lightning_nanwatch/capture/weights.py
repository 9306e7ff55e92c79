"""The parameters that each optimizer updates, and whether its last update left them finite."""

from collections.abc import Iterator
from functools import partial, reduce
from itertools import chain
from operator import attrgetter, is_not, itemgetter
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_nanwatch.utils.small_tensors import SmallTensors
from lightning_nanwatch.utils.tensors import (
    has_values,
    is_float,
    is_readable,
    nonfinite_kinds,
    screening_norm,
    total_norm,
)

# With these, going through the parameters runs no Python for each one.
_PARAMETERS, _GRADIENT, _IS_THERE = itemgetter("params"), attrgetter("grad"), partial(is_not, None)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return list(chain.from_iterable(map(_PARAMETERS, optimizer.param_groups)))


def state_holder(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer that holds the state, which for a ``ZeroRedundancyOptimizer`` is an inner one."""
    return getattr(optimizer, "optim", optimizer)


def gradients_of(parameters: list[Tensor]) -> list[Tensor]:
    return list(filter(_IS_THERE, map(_GRADIENT, parameters)))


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


class Weights:
    """Checks the parameters. One may hold infinities if it starts with -Inf, as a mask does, or is frozen with Inf."""

    def __init__(self, module: nn.Module, device: torch.device, optimizers_hold_them: bool) -> None:
        self._module, self._device, self._optimizers_hold_them = module, device, optimizers_hold_them
        named = dict(module.named_parameters())
        found = nonfinite_kinds(self._named())
        self._lenient = {
            name for name, kind in found.items() if kind == "-Inf" or (kind == "Inf" and not named[name].requires_grad)
        }
        self._lenient_ids = {id(_own_shard(named[name])) for name in self._lenient}
        frozen = {name: each for name, each in self._named() if not each.requires_grad and has_values(each)}
        self._frozen_norms = {name: total_norm([each], device) for name, each in frozen.items() if is_float(each)}
        self._broken_at_start = bool(found.keys() - self._lenient)
        self._sorted: WeakKeyDictionary[Optimizer, _Sorted] = WeakKeyDictionary()
        # This holds the norm of each optimizer's weights after its last update, and the step, epoch and batch of that.
        self._updates: WeakKeyDictionary[Optimizer, tuple[Tensor, tuple[int, int, int] | None]] = WeakKeyDictionary()

    def _named(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, _own_shard(parameter)) for name, parameter in self._module.named_parameters())

    def updated(self, optimizer: Optimizer, when: tuple[int, int, int] | None) -> None:
        """Measure the weights straight after an update; ``when`` is None if its gradients were not finite."""
        parameters = parameters_of(optimizer) if self._optimizers_hold_them else [each for _, each in self._named()]
        key = list(map(id, parameters))
        if (found := self._sorted.get(optimizer)) is None or found.ids != key:
            floats = [p for p in parameters if is_float(p) and has_values(p)]
            strict = [p for p in floats if id(p) not in self._lenient_ids]
            lenient = [p for p in floats if id(p) in self._lenient_ids]
            self._sorted[optimizer] = found = _Sorted(key, strict, lenient, SmallTensors())
        self._updates[optimizer] = screening_norm(found.join(found.strict), found.lenient, self._device), when

    def forget_update(self) -> None:
        self._updates.clear()

    def measure(self) -> Tensor | float:
        """Return a number that is not finite if the weights may be damaged."""
        if norms := [norm for norm, _ in self._updates.values()]:
            return reduce(torch.add, norms)
        return float("nan") if self._broken_at_start else 0.0

    def damage(self) -> dict[str, str]:
        return nonfinite_kinds(self._named(), self._lenient)

    def broken_by_update(self) -> tuple[int, int, int] | None:
        """The step, epoch and batch of the last update, if it is what broke the weights."""
        if self._broken_at_start:
            return None
        return next((when for norm, when in self._updates.values() if not norm.isfinite()), None)

    def untouched(self) -> set[str]:
        """The frozen parameters that are as they were at the start. A momentum encoder is frozen, but not untouched."""
        now = {name: total_norm([p], self._device) for name, p in self._named() if name in self._frozen_norms}
        return {name for name, norm in now.items() if torch.equal(norm, self._frozen_norms[name])}

    def largest(self) -> float:
        learning = [p for name, p in self._module.named_parameters() if p.requires_grad and name not in self._lenient]
        return max((float(p.detach().abs().max()) for p in learning if has_values(p) and p.numel()), default=0.0)

    def unreadable(self) -> list[str]:
        """The parameters that train, and that the checks must leave out."""
        learning = ((name, each) for name, each in self._module.named_parameters() if each.requires_grad)
        return [name for name, each in learning if not (each.is_meta or is_lazy(each) or is_readable(each))]
