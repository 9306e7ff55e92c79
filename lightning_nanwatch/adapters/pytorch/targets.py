"""What each module that a script calls itself is to the pack. That is worked out once, and not at every call."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_nanwatch.adapters.pytorch.models import Member, Models, layers_of_wrapping, parameter_ids
from lightning_nanwatch.adapters.pytorch.optimizers import Optimizers
from lightning_nanwatch.compat.dynamo import is_compiled, uncompiled


@dataclass(eq=False)
class Target:
    """It keeps nothing of the script's alive."""

    member: Member | None = None  # The module is this model, a part of it, or a wrapper around either.
    layer: Callable[[], nn.Module | None] = lambda: None  # This is the module without its wrappers.
    is_passed_through: bool = False  # It calls the model in turn, and that call is the one to note.
    is_ddp: bool = False
    is_compiled: bool = False
    moves_inputs: bool = False
    optimizers: list[weakref.ref[Optimizer]] = field(default_factory=list)


class Targets:
    """``admit`` is offered each trained module that is no part of ``models``, with its wrappers."""

    def __init__(self, models: Models, optimizers: Optimizers, admit: Callable[[list[nn.Module]], None]) -> None:
        self._models = models
        self._optimizers = optimizers
        self._admit = admit
        self._known: dict[int, tuple[weakref.ref[nn.Module], Target]] = {}
        self._trained: dict[int, tuple[weakref.ref[nn.Module], bool]] = {}
        self._version = -1

    def forget(self) -> None:
        self._known = {}
        self._trained = {}

    def is_trained(self, module: nn.Module) -> bool:
        """Whether it is a known model, a part of one or a wrapper around one. This admits no new model."""
        if (known := self._trained.get(key := id(module))) is None:
            is_trained = self._models.with_layer(layers_of_wrapping(module)[-1]) is not None
            known = self._trained[key] = weakref.ref(module, lambda _: self._trained.pop(key, None)), is_trained
        return known[1]

    def of(self, module: nn.Module) -> Target:
        if (version := self._optimizers.look_again()) != self._version:
            self._version = version
            self.forget()
        if (known := self._known.get(key := id(module))) is None:
            target = self._examine(module)
            known = self._known[key] = weakref.ref(module, lambda _: self._known.pop(key, None)), target
        return known[1]

    def _examine(self, module: nn.Module) -> Target:
        layers = layers_of_wrapping(module)
        layer = layers[-1]
        optimizers = self._optimizers.holding(parameter_ids(layer))
        if optimizers and self._models.with_layer(layer) is None:
            self._admit(layers)
        if (member := self._models.with_layer(layer)) is None:
            return Target(is_passed_through=self._models.are_within(layer))
        # Compiled code makes no call that could be seen, and DataParallel makes its calls on other threads.
        hides_calls = uncompiled(module) is not module or isinstance(module, nn.DataParallel)
        wrappers = layers[:-1] if hides_calls else [module]
        return Target(
            member,
            weakref.ref(layer),
            is_passed_through=layer is not module and not hides_calls,
            is_ddp=any(isinstance(each, DistributedDataParallel) for each in wrappers),
            is_compiled=is_compiled(module),
            moves_inputs=hides_calls and any(getattr(each, "device_ids", None) for each in wrappers),
            optimizers=list(map(weakref.ref, optimizers)),
        )
