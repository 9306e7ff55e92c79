"""Looks through Accelerate's wrapper around an optimizer, and follows its batches to the device."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_nanwatch.adapters.pytorch.data import PlainData
from lightning_nanwatch.adapters.pytorch.setup import Setup
from lightning_nanwatch.utils.patches import Patches


def accelerated_setup(model: nn.Module, optimizer: Any, scaler: GradScaler | None) -> Setup | None:
    """Return None unless Accelerate has prepared this optimizer."""
    wrapper = getattr(sys.modules.get("accelerate.optimizer"), "AcceleratedOptimizer", ())
    if not isinstance(optimizer, wrapper):
        return None
    state = optimizer.gradient_state
    own: Optimizer = optimizer.optimizer
    setup = Setup.plain(model, own, scaler or optimizer.scaler)
    return replace(setup, is_accumulating=lambda: not state.sync_gradients)


def follow_batches(data: PlainData, patches: Patches) -> bool:
    """Accelerate reads one batch ahead, so only this shows which copy is which. Return whether it is in use."""
    if not hasattr(loaders := sys.modules.get("accelerate.data_loader"), "send_to_device"):
        return False

    def send(original: Callable[..., Any], batch: object, *args: Any, **kwargs: Any) -> Any:
        data.note_copy(batch, copy := original(batch, *args, **kwargs))
        return copy

    patches.wrap(loaders, "send_to_device", send)
    return True
