"""Finding the optimizers that update a model, also those that the trainer does not know of."""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_nanwatch.capture.weights import parameters_of


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside a ``LightningOptimizer``."""
    return optimizer._optimizer if "_on_before_step" in vars(optimizer) else optimizer


def is_torchs_own(optimizer: Any) -> bool:
    """Whether its ``step`` is torch's, which leaves alone every parameter that has no gradient."""
    return getattr(type(optimizer).step, "__module__", "").startswith("torch.")


def _held_by(owner: Any) -> Iterator[Optimizer]:
    for value in vars(owner).values():
        items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else [value]
        if len(items) <= 64:  # a longer container holds data or state
            yield from (unwrapped(each) for each in items if isinstance(each, Optimizer))


def optimizers_of(trainer: Any) -> list[Any]:
    """The trainer's optimizers, those in attributes of its module and callbacks, and those that any of them wrap."""
    owners = (trainer.lightning_module, *trainer.callbacks)
    found = {id(each): each for each in (*trainer.optimizers, *(each for o in owners for each in _held_by(o)))}
    pending = list(found.values())
    while pending:
        inner = [each for each in _held_by(pending.pop()) if id(each) not in found]
        found |= {id(each): each for each in inner}
        pending += inner
    return list(found.values())


class Ownership:
    """Which optimizers hold parameters of the model, and which hold parameters that the ranks train together."""

    def __init__(self, module: nn.Module, ddp: DistributedDataParallel | None) -> None:
        self._module = module
        self._shared: set[int] | None = None  # without DDP, every parameter counts as shared
        if ddp is not None:
            kept = (p for name, p in module.named_parameters() if not {name, f".{name}"} & ddp.parameters_to_ignore)
            self._shared = {id(each) for each in kept if each.requires_grad}
        self._known: WeakKeyDictionary[Any, tuple[int, bool, bool]] = WeakKeyDictionary()

    def _look_up(self, optimizer: Any) -> tuple[int, bool, bool]:
        size = sum([len(group["params"]) for group in optimizer.param_groups])
        if self._known.get(optimizer, (None,))[0] != size:
            held = set(map(id, parameters_of(optimizer))) & set(map(id, self._module.parameters()))
            self._known[optimizer] = size, bool(held), bool(held if self._shared is None else held & self._shared)
        return self._known[optimizer]

    def updates_model(self, optimizer: Any) -> bool:
        return self._look_up(optimizer)[1]

    def updates_shared(self, optimizer: Any) -> bool:
        return self._look_up(optimizer)[2]


class Groups:
    """The parameters of each of the trainer's optimizers, whose gradients are measured separately.

    Args:
        with_rest: Add a last group for the model's parameters that none of them holds.
    """

    def __init__(self, trainer: Any, with_rest: bool) -> None:
        self._trainer, self._with_rest = trainer, with_rest
        self._key: Any = None
        self._rest: list[Tensor] = []

    def current(self) -> list[list[Tensor]]:
        groups = [parameters_of(optimizer) for optimizer in self._trainer.optimizers]
        if not self._with_rest:
            return groups
        if (key := (self._trainer.current_epoch, *map(id, self._trainer.optimizers), *map(len, groups))) != self._key:
            held = {id(parameter) for group in groups for parameter in group}
            self._key, self._rest = key, [p for p in self._trainer.lightning_module.parameters() if id(p) not in held]
        return [*groups, self._rest] if self._rest else groups

    def index_of(self, optimizer: Any) -> int:
        """The group of this optimizer's parameters. That of a wrapper's inner optimizer is the wrapper's."""
        if optimizer in self._trainer.optimizers:
            return int(self._trainer.optimizers.index(optimizer))
        held = set(map(id, parameters_of(optimizer)))
        return next((index for index, group in enumerate(self.current()) if held & set(map(id, group))), 0)
