"""Autograd's engine, its nodes and the hooks on tensors."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

#: These give a tensor's hooks by the ids of their handles, in the order in which they run.
gradient_hooks: Callable[[Tensor], dict[int, Any] | None] = attrgetter("_backward_hooks")
accumulation_hooks: Callable[[Tensor], dict[int, Any] | None] = attrgetter("_post_accumulate_grad_hooks")


def without_gradients(function: Callable[..., T], *args: Any) -> T:
    """Call a function as under ``torch.no_grad``, which would take a fifth of the time of a small model's norm."""
    recording = torch.is_grad_enabled()
    torch._C._set_grad_enabled(False)
    try:
        return function(*args)
    finally:
        torch._C._set_grad_enabled(recording)


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """Queue a callback from inside a backward pass. Callbacks run in the order in which they were queued."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_pass_id() -> int:
    return torch._C._current_graph_task_id()


def current_node() -> tuple[int, str | None]:
    """The number of the node that the latest op made. In a backward pass, the number and name of the node that runs."""
    node: Any = None if torch.is_grad_enabled() else torch._C._current_autograd_node()
    if node is None:
        return torch._C._autograd._get_sequence_nr() - 1, None
    return node._sequence_nr(), node.name()
