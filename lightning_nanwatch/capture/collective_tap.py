"""Observes the tensors that this rank puts into the model's own collectives.

Synced BatchNorm and a user's ``all_gather`` pass one rank's NaN to every rank, and their inputs show which rank had it
first. Every function of ``torch.distributed`` ends in a method of ``ProcessGroup``, however it was imported, so those
methods are wrapped while there is a listener. DDP's own reduction runs in C++ and is not seen here.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_nanwatch.utils.patches import Patches
from lightning_nanwatch.utils.untraced import call_untraced

# This maps each method that mixes the ranks' values to the position of the argument that this rank contributes.
_CONTRIBUTION = {
    "allreduce": 0,
    "allgather": 1,
    "all_gather_single": 1,
    "_allgather_base": 1,
    "reduce_scatter": 1,
    "reduce_scatter_single": 1,
    "_reduce_scatter_base": 1,
    "alltoall": 1,
    "alltoall_base": 1,
    "all_to_all_single": 1,
}

# The inputs of these methods are not measured. They are wrapped only for ``before_each``.
_OTHERS = ("barrier", "monitored_barrier", "broadcast", "reduce", "gather", "scatter", "allreduce_coalesced")

_FUNCTIONAL = ("all_reduce", "all_gather_single", "all_gather_tensor", "reduce_scatter_single", "reduce_scatter_tensor")

_listeners: list[Callable[[list[Tensor]], None]] = []
_before_hooks: list[Callable[[dist.ProcessGroup, str, tuple[Any, ...]], None]] = []
_originals: dict[str, object] = {}


def _flatten(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [tensor for item in value for tensor in _flatten(item)]


def _wrapped(name: str) -> Callable[..., Any]:
    original, position = getattr(dist.ProcessGroup, name), _CONTRIBUTION.get(name)

    def observe(group: dist.ProcessGroup, args: tuple[Any, ...]) -> None:
        for hook in _before_hooks:
            hook(group, name, args)
        if position is not None and len(args) > position:
            for listener in _listeners:
                listener(_flatten(args[position]))

    @torch.compiler.disable(recursive=False)
    @wraps(original)
    def method(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        call_untraced(observe, group, args)
        return original(group, *args, **kwargs)

    return method


@contextmanager
def _registered(functions: list[Any], function: Any) -> Iterator[None]:
    if not _originals:
        for name in (*_CONTRIBUTION, *_OTHERS):
            if name in vars(dist.ProcessGroup):
                _originals[name] = vars(dist.ProcessGroup)[name]
                setattr(dist.ProcessGroup, name, _wrapped(name))
    functions.append(function)
    try:
        yield
    finally:
        functions.remove(function)
        while _originals and not (_listeners or _before_hooks):
            setattr(dist.ProcessGroup, *_originals.popitem())


def listening(listener: Callable[[list[Tensor]], None]) -> AbstractContextManager[None]:
    """Call ``listener`` with the tensors that this rank contributes to each collective that mixes values."""
    return _registered(_listeners, listener)


def before_each(function: Callable[[dist.ProcessGroup, str, tuple[Any, ...]], None]) -> AbstractContextManager[None]:
    """Call ``function`` before every collective, with the process group and the method's name and arguments."""
    return _registered(_before_hooks, function)


def contribution(name: str, args: tuple[Any, ...]) -> list[Tensor]:
    """The tensors that this rank puts into a collective, if they must have the same size on every rank."""
    position = {"broadcast": 0, "reduce": 0, "gather": 1, "scatter": 0}.get(name, _CONTRIBUTION.get(name))
    is_even = "all_to_all" not in name and "alltoall" not in name
    return _flatten(args[position]) if is_even and position is not None and len(args) > position else []


def listen_to_functional(patches: Patches, listener: Callable[[list[Tensor]], None]) -> None:
    """Also call ``listener`` for tensor parallelism's collectives, which bypass the wrapped Python methods."""
    from torch.distributed import _functional_collectives as functional

    def wrapped(original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def function(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                listener([tensor])
            return original(tensor, *args, **kwargs)

        return function

    for name in _FUNCTIONAL:
        if hasattr(functional, name):
            patches.set(functional, name, wrapped(getattr(functional, name)))
