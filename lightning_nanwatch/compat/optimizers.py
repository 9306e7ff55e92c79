"""What optimizers, schedulers and the ``GradScaler`` keep track of."""

from collections.abc import Callable
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

#: A scaler scales nothing while this attribute is False.
SCALER_SWITCH = "_enabled"
#: This does not wait for the device, as ``get_scale`` does.
loss_scale: Callable[[Any], Tensor | None] = methodcaller("_get_scale_async")


def mark_stepped(optimizer: Any) -> None:
    """After a dropped update, keep a scheduler from warning that it was stepped before the optimizer."""
    optimizer._opt_called = True


def forget_unscaling(scaler: Any, optimizer: Optimizer) -> None:
    scaler._per_optimizer_states.pop(id(optimizer), None)


def note_no_overflow(scaler: Any, optimizer: Optimizer, device: torch.device) -> None:
    """Let ``scaler.update`` work although the scaler has not looked at this optimizer's gradients."""
    scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"] = {device: torch.zeros((), device=device)}


def parts_of_schedule(scheduler: object) -> tuple[list[Any], list[int]]:
    """The schedulers inside a chained or sequential one, and the steps at which a sequential one switches."""
    return getattr(scheduler, "_schedulers", []), getattr(scheduler, "_milestones", [])
