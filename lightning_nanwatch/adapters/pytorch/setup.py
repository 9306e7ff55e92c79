"""How the user's model, optimizer and precision are put together."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_nanwatch.capture.loop import Support
from lightning_nanwatch.compat.dynamo import uncompiled

_AUTOCAST = {torch.float16: "16-mixed", torch.bfloat16: "bf16-mixed"}


@dataclass(frozen=True)
class Setup:
    given: nn.Module  # The user's function gets this, with all of its wrappers.
    wrapped: nn.Module  # This is the same without Fabric's wrapper and an outer `torch.compile`.
    optimizer: Optimizer
    scaler: GradScaler | None
    backward: Callable[[Tensor], None]
    precision: str = "32-true"
    reduced: Support | None = None  # This is set if the strategy is known not to allow everything.
    loggers: Sequence[Any] = ()
    strategy: Any = None  # This is Fabric's.
    is_accumulating: Callable[[], bool] = lambda: False  # The optimizer's wrapper will make no step for this batch.

    @classmethod
    def plain(cls, model: nn.Module, optimizer: Optimizer, scaler: GradScaler | None) -> "Setup":
        def backward(loss: Tensor) -> None:
            (loss if scaler is None else scaler.scale(loss)).backward()

        return cls(model, uncompiled(model), optimizer, scaler, backward)

    @property
    def model(self) -> nn.Module:
        return uncompiled(self.wrapped.module) if isinstance(self.wrapped, DistributedDataParallel) else self.wrapped


def autocast_now(device: torch.device) -> str | None:
    """The precision of the autocast that is on, if one is."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return _AUTOCAST.get(torch.get_autocast_dtype(device.type)) if is_on else None


def autocast_for(precision: str | None, device: torch.device) -> AbstractContextManager[object]:
    dtype = next((dtype for dtype, name in _AUTOCAST.items() if name == precision), None)
    return nullcontext() if dtype is None else torch.autocast(device.type, dtype)
