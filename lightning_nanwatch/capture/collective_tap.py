"""A look at what this rank puts into the collectives that the model itself makes.

Synced BatchNorm, torch's or ours, and a user's ``all_gather`` hand one rank's NaN to every rank. What went in tells
who had it first. Every function of ``torch.distributed`` ends in a method of ``ProcessGroup``, however it was
imported, so those methods are wrapped while anyone listens. DDP's own reduction is in C++ and does not pass here.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_nanwatch.utils.patches import Patches

# Each method that mixes ranks' values, and the position of the argument that this rank contributes.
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

# These mix no values that a step's flags are about.
_OTHERS = ("barrier", "monitored_barrier", "broadcast", "reduce", "gather", "scatter", "allreduce_coalesced")

_listeners: list[Callable[[list[Tensor]], None]] = []
_announcers: list[Callable[[int], None]] = []
_originals: dict[str, Any] = {}


def _flatten(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [tensor for item in value for tensor in _flatten(item)]


def _tapped(original: Callable[..., Any], position: int | None) -> Callable[..., Any]:
    def method(group: Any, *args: Any, **kwargs: Any) -> Any:
        for announce in _announcers:
            announce(group.size())
        if position is not None and len(args) > position:
            for listener in _listeners:
                listener(_flatten(args[position]))
        return original(group, *args, **kwargs)

    return method


@contextmanager
def _tapping(functions: list[Any], function: Any) -> Iterator[None]:
    if not _originals:
        for name in (*_CONTRIBUTION, *_OTHERS):
            if name in vars(dist.ProcessGroup):
                _originals[name] = vars(dist.ProcessGroup)[name]
                setattr(dist.ProcessGroup, name, _tapped(getattr(dist.ProcessGroup, name), _CONTRIBUTION.get(name)))
    functions.append(function)
    try:
        yield
    finally:
        functions.remove(function)
        while _originals and not (_listeners or _announcers):
            setattr(dist.ProcessGroup, *_originals.popitem())


def listening(listener: Callable[[list[Tensor]], None]) -> AbstractContextManager[None]:
    """Pass on the tensors that this rank contributes to each collective that mixes values."""
    return _tapping(_listeners, listener)


def before_each(function: Callable[[int], None]) -> AbstractContextManager[None]:
    """Call ``function`` with the size of the process group before every collective."""
    return _tapping(_announcers, function)


def hear_functional(patches: Patches, listener: Callable[[list[Tensor]], None]) -> None:
    """Also hear the collectives of tensor parallelism, which reach the process group without passing Python."""
    from torch.distributed import _functional_collectives as functional

    def tapped(original: Callable[..., Any]) -> Callable[..., Any]:
        def function(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                listener([tensor])
            return original(tensor, *args, **kwargs)

        return function

    for name in (
        "all_reduce",
        "all_gather_single",
        "all_gather_tensor",
        "reduce_scatter_single",
        "reduce_scatter_tensor",
    ):
        if hasattr(functional, name):
            patches.set(functional, name, tapped(getattr(functional, name)))
