"""Observes the tensors that this rank puts into the model's own collectives.

Synced BatchNorm and a user's ``all_gather`` pass one rank's NaN to every rank, and their inputs show which rank had it
first. Every function of ``torch.distributed`` ends in a method of ``ProcessGroup``, however it was imported, so those
methods are wrapped while there is a listener. DDP's own reduction runs in C++ and is not seen here.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_nanwatch.compat.collective_counts import TRANSFERS, collectives_made, discount_transfer
from lightning_nanwatch.compat.distributed import COLLECTIVES, functional_collectives
from lightning_nanwatch.utils.patches import Patches
from lightning_nanwatch.utils.untraced import untraced

_MIXING = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
_FUNCTIONAL = ("all_reduce", "all_gather_single", "all_gather_tensor", "reduce_scatter_single", "reduce_scatter_tensor")

_Hook = Callable[[dist.ProcessGroup, str, tuple[Any, ...]], None]
_hooks: list[_Hook] = []
_wrapped_methods = Patches()


def _flatten(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [tensor for item in value for tensor in _flatten(item)]


def _given(name: str, args: tuple[Any, ...]) -> list[Tensor]:
    position = COLLECTIVES[name][1]
    return _flatten(args[position]) if position is not None and len(args) > position else []


def _wrapped(name: str) -> Callable[..., Any]:
    original = getattr(dist.ProcessGroup, name)

    @untraced
    def observe(group: dist.ProcessGroup, args: tuple[Any, ...]) -> None:
        for hook in _hooks[::-1]:  # A later one may stop the call, which an earlier one should then not note.
            hook(group, name, args)

    @torch.compiler.disable(recursive=False)
    @wraps(original)
    def collective(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        observe(group, args)
        return original(group, *args, **kwargs)

    @untraced
    def keep_count(group: dist.ProcessGroup, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in COLLECTIVES:
            observe(group, args)
        before = collectives_made(group)
        try:
            return original(group, *args, **kwargs)
        finally:
            discount_transfer(group, name, before)

    @torch.compiler.disable(recursive=False)
    @wraps(original)
    def transfer(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        return keep_count(group, args, kwargs)

    return transfer if name in TRANSFERS else collective


@contextmanager
def before_each(function: _Hook) -> Iterator[None]:
    """Call ``function`` before every collective, with the process group and the method's name and arguments."""
    if not _hooks:
        for name in {*COLLECTIVES, *TRANSFERS} & vars(dist.ProcessGroup).keys():
            _wrapped_methods.set_on_class(dist.ProcessGroup, name, _wrapped(name))
    _hooks.append(function)
    try:
        yield
    finally:
        _hooks.remove(function)
        if not _hooks:
            _wrapped_methods.close()


def mixed(name: str, args: tuple[Any, ...]) -> list[Tensor]:
    """The tensors that this rank puts into a collective, if that mixes the ranks' values."""
    return _given(name, args) if COLLECTIVES[name][0] in _MIXING else []


def contribution(name: str, args: tuple[Any, ...]) -> list[Tensor]:
    """The tensors that this rank puts into a collective, if they must have the same size on every rank."""
    return [] if COLLECTIVES[name][0] == "all_to_all" else _given(name, args)


def listen_to_functional(patches: Patches, listener: Callable[[list[Tensor]], None]) -> None:
    """Also call ``listener`` for tensor parallelism's collectives, which bypass the wrapped Python methods."""
    functional = functional_collectives()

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
