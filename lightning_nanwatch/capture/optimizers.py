"""Finds the optimizers that update a model, including those that the trainer does not know of, and which is next."""

from collections.abc import Callable, Container, Iterable, Iterator
from itertools import islice
from weakref import WeakKeyDictionary, WeakValueDictionary

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_nanwatch.capture.weights import parameters_of
from lightning_nanwatch.records.progress import Progress


def is_torchs_own(optimizer: Optimizer) -> bool:
    """Whether its ``step`` is torch's, which leaves alone every parameter that has no gradient."""
    return getattr(type(optimizer).step, "__module__", "").startswith("torch.")


def find_optimizers(
    known: list[Optimizer], owners: Iterable[object], unwrap: Callable[[Optimizer], Optimizer]
) -> list[Optimizer]:
    """The known optimizers, those in attributes of these owners, and those that any of them wrap."""

    def held_by(owner: object) -> Iterator[Optimizer]:
        for held in vars(owner).values():
            items = held if isinstance(held, (list, tuple)) else [held]
            items = [*islice(held.values(), 65)] if isinstance(held, dict) else items
            if len(items) <= 64:  # A longer container holds data or state.
                yield from (unwrap(each) for each in items if isinstance(each, Optimizer))

    found = {id(each): each for each in (*known, *(each for owner in owners for each in held_by(owner)))}
    pending = list(found.values())
    while pending:
        inner = [each for each in held_by(pending.pop()) if id(each) not in found]
        found |= {id(each): each for each in inner}
        pending += inner
    return list(found.values())


def ignored_by(ddp: DistributedDataParallel) -> set[str]:
    """The names of the parameters and buffers that DDP leaves alone. It knows the model's own with a dot in front."""
    return {name.removeprefix(".") for name in ddp.parameters_to_ignore}


def reduced_parameters(ddp: DistributedDataParallel) -> dict[str, Tensor]:
    """The parameters that DDP expects a gradient for, in the order of its indices, if none was frozen since."""
    ignored = ignored_by(ddp)
    return {name: p for name, p in ddp.module.named_parameters() if p.requires_grad and name not in ignored}


class Ownership:
    """Which optimizers hold parameters of the model, and which hold parameters that the ranks train together.

    Args:
        unreplicated: DDP ignores these parameters. Without DDP this is None, and every parameter counts as shared.
    """

    def __init__(self, module: nn.Module, unreplicated: Container[str] | None) -> None:
        self._module = module
        self._shared = None
        if unreplicated is not None:
            self._shared = {
                id(p) for name, p in module.named_parameters() if p.requires_grad and name not in unreplicated
            }
        self._known: WeakKeyDictionary[Optimizer, tuple[int, bool, bool]] = WeakKeyDictionary()

    def _look_up(self, optimizer: Optimizer) -> tuple[int, bool, bool]:
        size = sum([len(group["params"]) for group in optimizer.param_groups])
        if self._known.get(optimizer, (None,))[0] != size:
            held = set(map(id, parameters_of(optimizer))) & set(map(id, self._module.parameters()))
            self._known[optimizer] = size, bool(held), bool(held if self._shared is None else held & self._shared)
        return self._known[optimizer]

    def updates_model(self, optimizer: Optimizer) -> bool:
        return self._look_up(optimizer)[1]

    def updates_shared(self, optimizer: Optimizer) -> bool:
        return self._look_up(optimizer)[2]


class Groups:
    """The parameters of each of the loop's optimizers, whose gradients are measured separately."""

    def __init__(self, model: nn.Module, progress: Progress) -> None:
        self._model = model
        self._progress = progress
        self._key: tuple[int, ...] | None = None
        self._rest: list[Tensor] = []

    def of(self, optimizers: list[Optimizer], with_rest: bool = False) -> list[list[Tensor]]:
        """``with_rest`` adds a last group for the model's parameters that none of them holds."""
        groups = [parameters_of(optimizer) for optimizer in optimizers]
        if not with_rest:
            return groups
        key = (self._progress.epoch, *map(id, optimizers), *map(len, groups))
        if key != self._key:
            held = {id(parameter) for group in groups for parameter in group}
            self._key = key
            self._rest = [each for each in self._model.parameters() if id(each) not in held]
        return [*groups, self._rest] if self._rest else groups

    def index_of(self, optimizer: Optimizer, optimizers: list[Optimizer]) -> int:
        """Return the index of this optimizer's group. An inner optimizer gets the group of its wrapper."""
        if optimizer in optimizers:
            return optimizers.index(optimizer)
        held = set(map(id, parameters_of(optimizer)))
        return next((index for index, group in enumerate(self.of(optimizers)) if held & set(map(id, group))), 0)


class NextOptimizer:
    """Guesses which optimizer a backward pass is for, before any of them has been stepped.

    It expects the one that was stepped the last time that the same line made a backward pass. The guess only selects
    the curves and the usual loss, which are separate for each optimizer, as a GAN needs.
    """

    def __init__(self) -> None:
        self._followed: WeakValueDictionary[object, Optimizer] = WeakValueDictionary()
        self._pending: set[object] = set()  # These are the keys of the backward passes since the last update.

    def guess(self, optimizers: list[Optimizer], updates_so_far: int, line: object) -> Optimizer:
        learning = [each for each in optimizers if any(p.requires_grad for p in parameters_of(each))] or optimizers
        key = (line, updates_so_far, *map(id, learning))
        self._pending.add(key)
        if (known := self._followed.get(key)) is not None:
            return known
        reached = [each for each in learning if any(p.grad is not None for p in parameters_of(each))] or learning
        return reached[min(updates_so_far, len(reached) - 1)]

    def stepped(self, optimizer: Optimizer) -> None:
        while self._pending:
            self._followed[self._pending.pop()] = optimizer
