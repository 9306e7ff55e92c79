"""The models that a script trains. None of them is kept alive, so that the script can free one and build the next."""

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_nanwatch.capture.optimizers import ignored_by
from lightning_nanwatch.compat.dynamo import uncompiled
from lightning_nanwatch.compat.fsdp import shards_of


def is_wrapper(module: nn.Module) -> bool:
    is_fabrics = type(module).__name__.endswith("FabricModule")
    return (
        is_fabrics or isinstance(module, (DistributedDataParallel, nn.DataParallel)) or uncompiled(module) is not module
    )


def layers_of_wrapping(module: nn.Module) -> list[nn.Module]:
    """The module, then what it wraps, and so on down to the model."""
    return [module, *layers_of_wrapping(next(module.children()))] if is_wrapper(module) else [module]


def parameter_ids(module: nn.Module) -> set[int]:
    return set(map(id, [*module.parameters(), *shards_of(module)]))


def largest_holder(parameters: set[int]) -> nn.Module | None:
    """Search the heap for the whole model that has any of these parameters. A script may call only its parts."""
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "training" in vars(each)]
    parts = {id(child) for each in modules if not is_wrapper(each) for child in each.children()}
    roots = {id(each): each for each in modules if id(each) not in parts and not is_wrapper(each)}
    held = {key: parameter_ids(each) for key, each in roots.items()}
    holders = [key for key in roots if held[key] & parameters]
    return roots[max(holders, key=lambda key: len(held[key]))] if holders else None


@dataclass(eq=False)
class Member:
    name: str  # This begins the names of its layers. It is empty for the first model.
    module: Callable[[], nn.Module | None]
    wrapper: Callable[[], DistributedDataParallel | None] = lambda: None
    ignored: set[str] | None = None  # DDP leaves these alone. It is None if DDP has never wrapped the model.


class Models(nn.Module):
    """All of them as one module, which can list its layers but cannot be called.

    Args:
        on_leave: This is called when one of them is being freed, which may be on any thread and at any time.
    """

    def __init__(self, on_leave: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self.members: list[Member] = []
        self._on_leave = on_leave
        self._joined = 0

    def join(self, module: nn.Module, ddp: DistributedDataParallel | None = None) -> Member:
        member = next((each for each in self.members if each.module() is module), None)
        if member is None:
            member = Member(self._name_for(module, is_shared=ddp is not None), weakref.ref(module, self._leave))
            self.members = [*self.members, member]
            self._joined += 1
        if ddp is not None:
            member.wrapper = weakref.ref(ddp)
            member.ignored = {f"{member.name}.{name}".removeprefix(".") for name in ignored_by(ddp)}
        return member

    def _name_for(self, module: nn.Module, is_shared: bool) -> str:
        """The ranks free their models at different times, so a shared model's name depends only on its turn."""
        kind = type(module).__name__
        if is_shared:
            return {0: "", 1: kind}.get(self._joined, f"{kind}_{self._joined + 1}")
        taken = {each.name for each in self.members}
        return next(name for name in ("", kind, f"{kind}_{self._joined + 1}") if name not in taken)

    def _leave(self, _: object) -> None:
        self.members = [each for each in self.members if each.module() is not None]
        self._on_leave()

    def _alive(self) -> Iterator[tuple[Member, nn.Module]]:
        return ((each, module) for each in self.members if (module := each.module()) is not None)

    def with_layer(self, layer: nn.Module) -> Member | None:
        return next((each for each, module in self._alive() if any(layer is part for part in module.modules())), None)

    def with_parameters(self, parameters: Iterable[Tensor]) -> list[Member]:
        wanted = set(map(id, parameters))
        return [each for each, module in self._alive() if not wanted.isdisjoint(map(id, module.parameters()))]

    def are_within(self, outer: nn.Module) -> bool:
        parts = set(map(id, outer.modules()))
        return any(id(module) in parts for _, module in self._alive())

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        memo = set() if memo is None else memo
        for member, module in self._alive():
            yield from module.named_modules(memo, member.name, remove_duplicate)

    def get_submodule(self, target: str) -> nn.Module:
        return dict(self.named_modules())[target]
