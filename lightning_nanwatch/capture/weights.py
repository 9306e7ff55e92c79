"""The parameters that each optimizer updates, and whether they are still finite.

A read of the weights comes after any damage, and so only makes its finding earlier. They are therefore read around the
first updates, now and then after that, and whenever a step has failed or something is about to rely on them.
"""

import math
from collections.abc import Iterator
from functools import partial, reduce
from itertools import chain, compress, filterfalse
from operator import attrgetter, is_, is_not, itemgetter
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_nanwatch.capture.step import Norms
from lightning_nanwatch.compat.modules import own_parameters
from lightning_nanwatch.compat.tensors import indices_of
from lightning_nanwatch.utils.small_tensors import SmallTensors
from lightning_nanwatch.utils.tensors import (
    dense,
    has_values,
    is_float,
    is_readable,
    nonfinite_kinds,
    norm_of,
    total_norm,
    with_lenient,
)

# With these, going through the parameters runs no Python for each one.
_PARAMETERS = itemgetter("params")
_GRADIENT = attrgetter("grad")
_IS_THERE = partial(is_not, None)


_BRACKETED = 32  # The weights are read before and after this many first updates, and again after a rollback.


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
    """An optimizer's parameters, by how they are read."""

    ids: list[int]
    strict: list[Tensor]
    lenient: list[Tensor]  # These may hold infinities.
    sparse: list[Tensor]  # Only the rows that have a gradient are read.
    join: SmallTensors


class BrokenAt(NamedTuple):
    """The update that has made the weights non-finite, although its gradients were finite."""

    step: int
    epoch: int
    batch_idx: int


class _Update(NamedTuple):
    """An optimizer's last update, with the norms of its weights around it if those were read."""

    before: Tensor | None
    after: Tensor | None
    when: tuple[int, int, int] | None
    number: int


def _used_rows(parameter: Tensor) -> Tensor:
    gradient = parameter.grad
    rows = indices_of(gradient)[0] if gradient is not None and gradient.is_sparse else None
    return parameter.detach()[:0] if rows is None else parameter.detach().index_select(0, rows)


def _has_unusable_settings(optimizer: Optimizer) -> bool:
    """Whether a learning rate is not finite, or an epsilon is 0 in the dtype of its weights."""
    for group in optimizer.param_groups:
        epsilon = group.get("eps")
        dtypes = {each.dtype for each in group["params"] if each.requires_grad} if isinstance(epsilon, float) else set()
        if not math.isfinite(group.get("lr") or 0) or any(torch.tensor(epsilon, dtype=each) == 0 for each in dtypes):
            return True
    return False


def _looks_intended(parameter: Tensor, kind: str) -> bool:
    """A ban is -Inf, and a frozen best score is reset to Inf. An overflow leaves various huge values beside it."""
    values = dense(parameter)
    if kind != "-Inf":
        return not parameter.requires_grad and bool(values.isposinf().all())
    return len(values[values.isfinite() & values.square().isinf()].unique()) < 2


class Weights:
    """Checks the parameters. One may hold infinities if it is a mask with -Inf, or is frozen with Inf."""

    def __init__(self, module: nn.Module, device: torch.device, optimizers_hold_them: bool) -> None:
        self._module = module
        self._device = device
        self._optimizers_hold_them = optimizers_hold_them
        self._sorted: WeakKeyDictionary[Optimizer, _Sorted] = WeakKeyDictionary()
        self._updates: WeakKeyDictionary[Optimizer, _Update] = WeakKeyDictionary()
        self._before: WeakKeyDictionary[Optimizer, Tensor] = WeakKeyDictionary()
        self._latest: WeakKeyDictionary[Optimizer, Tensor] = WeakKeyDictionary()
        #: Whether an update has been made since ``damage`` last read all of the weights.
        self.are_unread = False
        self.survey()

    def survey(self) -> None:
        """Note what the parameters hold as their training begins."""
        named = dict(self._module.named_parameters())
        found = nonfinite_kinds(self._named())
        self._lenient = {
            name for name, kind in found.items() if kind == "-Inf" or (kind == "Inf" and not named[name].requires_grad)
        }
        self._new_masks: set[str] = set()  # No step has been shown to pass with these.
        self._no_masks: set[str] = set()  # A step has failed with these.
        frozen = {name: each for name, each in self._named() if not each.requires_grad and has_values(each)}
        self._frozen_norms = {name: norm_of(each, self._device) for name, each in frozen.items() if is_float(each)}
        embeddings = (each for each in self._module.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
        #: These are the ids of the parameters of which a step touches only some rows.
        self.with_sparse_gradients = {id(own_parameters(each).get("weight")) for each in embeddings if each.sparse}
        self._broken_at_start = bool(found.keys() - self._lenient)
        self._sorted.clear()

    def _named(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, _own_shard(parameter)) for name, parameter in self._module.named_parameters())

    def _count(self, optimizer: Optimizer) -> int:
        return self._updates[optimizer].number if optimizer in self._updates else 0

    def before_update(self, optimizer: Optimizer) -> None:
        """Measure the weights just before one of the first updates. Only that shows that an update has broken them."""
        if self._count(optimizer) < _BRACKETED:
            self._before[optimizer] = self.read(optimizer).total

    def updated(self, optimizer: Optimizer, when: tuple[int, int, int] | None) -> None:
        """Note an update. ``when`` is None if its gradients were not finite."""
        self.are_unread = True
        if self._new_masks and when is not None:
            self._new_masks = set()
        before = self._before.pop(optimizer, None)
        after = None if before is None else self.read(optimizer).total
        self._updates[optimizer] = _Update(before, after, when, self._count(optimizer) + 1)

    def read(self, optimizer: Optimizer) -> Norms:
        """Measure an optimizer's weights, without waiting for the device. ``measure`` gives the total from now on."""
        found = self._sort(optimizer)
        each, places = found.join.norms(found.strict)
        total = torch.linalg.vector_norm(each)
        if found.sparse:
            total = total.hypot(total_norm(list(map(_used_rows, found.sparse)), self._device))
        self._latest[optimizer] = total = with_lenient(total, found.lenient)
        return Norms(total, each, list(map(id, map(found.strict.__getitem__, places))))

    def _sort(self, optimizer: Optimizer) -> _Sorted:
        parameters = parameters_of(optimizer) if self._optimizers_hold_them else [each for _, each in self._named()]
        idle = compress(parameters, map(partial(is_, None), map(_GRADIENT, parameters)))  # These may be offloaded.
        key = [*map(id, parameters), *map(id, filterfalse(has_values, idle))]
        if (found := self._sorted.get(optimizer)) is None or found.ids != key:
            self._sorted[optimizer] = found = _Sorted(key, [], [], [], SmallTensors(self._device))
            lenient = {id(each) for name, each in self._named() if name in self._lenient} if self._lenient else ()
            for each in (p for p in parameters if is_float(p) and has_values(p)):
                if each.grad is not None and each.grad.is_sparse:
                    self.with_sparse_gradients.add(id(each))
                kind = found.sparse if id(each) in self.with_sparse_gradients else found.strict
                (found.lenient if id(each) in lenient else kind).append(each)
        return found

    def forget_update(self) -> None:
        self._updates.clear()
        self._latest.clear()

    def measure(self) -> Tensor | float:
        """Return a number that is not finite if the weights may have been damaged when they were last read."""
        if norms := list(self._latest.values()):
            return reduce(torch.add, norms)
        return float("nan") if self._broken_at_start and not self._updates else 0.0

    def damage(self, step_has_failed: bool = False) -> dict[str, str]:
        """Read all of the weights exactly. This waits for the device."""
        self.are_unread = False
        if step_has_failed and self._new_masks:
            self._lenient -= self._new_masks
            self._sorted.clear()
        found = nonfinite_kinds(self._named(), self._lenient)
        if step_has_failed:
            self._no_masks = set(found)
        elif found and self._are_masks(found):
            self._new_masks |= found.keys()
            self._lenient |= found.keys()
            self._sorted.clear()
            found = {}
        if not found and not math.isfinite(self.measure()):
            self._latest.clear()  # They have been mended, or only their norm had overflowed.
        return found

    def _are_masks(self, found: dict[str, str]) -> bool:
        """Whether the user's code seems to have written these infinities on purpose."""
        if not found.keys().isdisjoint(self._no_masks) or any(map(_has_unusable_settings, self._updates)):
            return False
        return all(_looks_intended(each, found[name]) for name, each in self._named() if name in found)

    def broken_at(self) -> BrokenAt | None:
        """The last update, if it is shown to be what broke the weights."""
        for optimizer, (before, after, when, _) in () if self._broken_at_start else self._updates.items():
            if before is None or after is None:
                is_shown = _has_unusable_settings(optimizer)
            else:
                is_shown = bool(before.isfinite() and not after.isfinite())
            if is_shown and when is not None:
                return BrokenAt(*when)
        return None

    def untouched(self) -> set[str]:
        """The frozen parameters that are as they were at the start. A momentum encoder is frozen, but not untouched."""
        now = {name: norm_of(p, self._device) for name, p in self._named() if name in self._frozen_norms}
        return {name for name, norm in now.items() if torch.equal(norm, self._frozen_norms[name])}

    def largest(self) -> float:
        learning = [p for name, p in self._module.named_parameters() if p.requires_grad and name not in self._lenient]
        own = (dense(each) for each in learning if has_values(each))  # A rank's shard may be empty.
        sizes = [torch.linalg.vector_norm(each, math.inf).to(self._device).float() for each in own if each.numel()]
        return float(torch.stack(sizes).max()) if sizes else 0.0

    def unreadable(self) -> list[str]:
        """The parameters that train, and that the checks must leave out."""
        learning = ((name, each) for name, each in self._module.named_parameters() if each.requires_grad)
        return [name for name, each in learning if not (each.is_meta or is_lazy(each) or is_readable(each))]
