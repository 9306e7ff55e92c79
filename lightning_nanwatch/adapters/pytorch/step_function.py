"""Rerunning the user's function of a model and a batch."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_nanwatch.adapters.pytorch.setup import Setup, autocast_for
from lightning_nanwatch.capture.optimizers import find_optimizers
from lightning_nanwatch.compat.distributed import inputs_on
from lightning_nanwatch.compat.dynamo import is_compiled
from lightning_nanwatch.compat.optimizers import SCALER_SWITCH
from lightning_nanwatch.replay.step_function import StepFunction
from lightning_nanwatch.utils.patches import Patches


def loss_in(output: Any) -> Tensor:
    """The loss in what the user's function has returned.

    Raises:
        TypeError: If there is none.
    """
    loss = output.get("loss") if isinstance(output, Mapping) else output
    loss = loss[0] if isinstance(loss, (tuple, list)) and loss else loss
    if not isinstance(loss, Tensor):
        forms = 'the loss, a tuple that begins with it, or a dict with the key "loss"'
        raise TypeError(f"The function that is given to `step` must return {forms}, and not {type(output).__name__}.")
    return loss


class PlainStep(StepFunction):
    """``function`` and ``autocast`` are those of the latest step."""

    def __init__(self, setup: Setup, device: torch.device) -> None:
        self._setup = setup
        self._device = device
        self.model = setup.model
        self.function: Callable[..., Any] | None = None
        self.autocast: str | None = None

    def all_optimizers(self) -> list[Optimizer]:
        return find_optimizers([self._setup.optimizer], (), lambda each: each)

    def trainable(self) -> dict[str, bool]:
        return {name: each.requires_grad for name, each in self.model.named_parameters()}

    def is_compiled(self) -> bool:
        return is_compiled(self.function) or is_compiled(self._setup.given)

    def isolate(self, on_backward: Callable[[Tensor], None], undo: Patches) -> None:
        if isinstance(ddp := self._setup.wrapped, DistributedDataParallel):
            undo.set(ddp, "forward", partial(self._forward, ddp))
        if self._setup.scaler is not None:
            undo.set(self._setup.scaler, SCALER_SWITCH, False)

    def _forward(self, ddp: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
        """Do what DDP's forward pass does, without its reducer."""
        if ddp.device_ids:
            args, kwargs = inputs_on(self._device, args, kwargs)
        return ddp.module(*args, **kwargs)

    def run(self, batch: Any, arguments: tuple[Any, ...], on_backward: Callable[[Tensor], None], float32: bool) -> None:
        assert self.function is not None, "a step is rerun only after it has run"
        with autocast_for(None if float32 else self.autocast, self._device):
            loss = loss_in(self.function(self._setup.given, batch, *arguments))
        self._setup.backward(loss)
        on_backward(loss)

    def describe(self) -> tuple[str, dict[str, Any], dict[str, float]]:
        return self.autocast or self._setup.precision, {}, {}
