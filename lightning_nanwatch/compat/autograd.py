"""Autograd's engine, its nodes and the hooks on tensors."""

from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter, methodcaller
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

#: These give a tensor's hooks by the ids of their handles, in the order in which they run.
gradient_hooks: Callable[[Tensor], dict[int, Any] | None] = attrgetter("_backward_hooks")
accumulation_hooks: Callable[[Tensor], dict[int, Any] | None] = attrgetter("_post_accumulate_grad_hooks")


def without_gradients(function: Callable[..., T], *args: Any) -> T:
    """Call a function as under ``torch.no_grad``, which would take a fifth of the time of a small model's norm."""
    if not torch.is_grad_enabled():
        return function(*args)
    torch._C._set_grad_enabled(False)
    try:
        return function(*args)
    finally:
        torch._C._set_grad_enabled(True)


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """Queue a callback from inside a backward pass. Callbacks run in the order in which they were queued."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_pass_id() -> int:
    return torch._C._current_graph_task_id()


def current_node() -> tuple[int, str | None]:
    """The number of the node that the latest op made. In a backward pass, the number and name of the node that runs."""
    node: Any = None if torch.is_grad_enabled() else torch._C._current_autograd_node()
    if node is None:
        return next_node_number() - 1, None
    return node._sequence_nr(), node.name()


#: Autograd numbers the nodes that a thread makes. These give a node's number, and that of the next one.
number_of: Callable[[Any], int] = methodcaller("_sequence_nr")


def next_node_number() -> int:
    return torch._C._autograd._get_sequence_nr()


def saved_for_backward(node: Any) -> dict[str, Any]:
    """What a node of one of torch's ops holds, by the names of the op's arguments, and perhaps as ``result``.

    A tensor that lies behind a hook is left out, since reading it would run a checkpointed function again.
    """
    saved = {}
    kind: Any = type(node)
    for name, attribute, raw in _saved_names(kind):
        if raw is None or getattr(getattr(node, raw), "unpack_hook", True) is None:
            saved[name] = getattr(node, attribute)
    return saved


@lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[tuple[str, str, str | None]]:
    names = [each for each in dir(kind) if each.startswith("_saved_")]
    return [(each[7:], each, f"_raw{each}" if hasattr(kind, f"_raw{each}") else None) for each in names]


def is_transformed() -> bool:
    """Whether ops are being traced, batched or intercepted, so that they are not those of an ordinary step."""
    fx = torch.fx._symbolic_trace
    is_fx_tracing = getattr(fx, "is_fx_symbolic_tracing", None) or fx.is_fx_tracing  # Recent releases warn in this one.
    is_traced = torch._C._is_tracing() or is_fx_tracing()
    is_intercepted = torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active()
    return bool(is_traced or is_intercepted or torch.compiler.is_compiling())
