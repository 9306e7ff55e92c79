"""Rerunning a script's calls of its model, with the gradients that reached their outputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.adapters.pytorch.setup import autocast_for
from lightning_nanwatch.capture.loop import Loop
from lightning_nanwatch.compat.dispatch import outside_modes
from lightning_nanwatch.compat.dynamo import is_compiled
from lightning_nanwatch.replay.step_function import StepFunction
from lightning_nanwatch.utils.batches import map_tensors, tensors_of
from lightning_nanwatch.utils.patches import Patches
from lightning_nanwatch.utils.random_state import RandomState
from lightning_nanwatch.utils.tensors import dense, nonfinite_kind


class Seed(NamedTuple):
    """The gradient of one output. Random values of the same size stand in if it was not kept, or does not fit."""

    values: Tensor | None = None
    spread: float = 1.0

    def like(self, output: Tensor) -> Tensor:
        if self.values is not None and self.values.shape == output.shape:
            return self.values.to(output.device, output.dtype)
        generator = torch.Generator().manual_seed(0)
        row = torch.randn(output.shape[1:], generator=generator, device="cpu") * self.spread
        signs = torch.randn(output.shape[:1] + (1,) * row.ndim, generator=generator, device="cpu").sign()
        return torch.ones_like(output) * row.to(output.device, output.dtype) * signs.to(output.device, output.dtype)


class Rerun(NamedTuple):
    """All that one call needs besides its inputs. Another rank can use it too."""

    module: str
    random: RandomState
    autocast: str | None
    seeds: dict[str, Seed]
    moves_inputs: bool  # A wrapper has moved the inputs to the device.


class RecordedCalls(StepFunction):
    """A case's batch has the inputs of one call or a list of them, and its arguments are the ``Rerun`` for each."""

    loss_suffices = True

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.model = loop.model

    def all_optimizers(self) -> list[Optimizer]:
        return self._loop.all_optimizers()

    def trainable(self) -> dict[str, bool]:
        return {name: each.requires_grad for name, each in self.model.named_parameters()}

    def is_compiled(self) -> bool:
        return any(is_compiled(each.forward) for each in self.model.modules())

    def isolate(self, on_backward: Callable[[Tensor], None], undo: Patches) -> None:
        """The model is called without its wrappers and without the script, so there is nothing more to turn off."""

    def run(self, batch: Any, arguments: tuple[Any, ...], on_backward: Callable[[Tensor], None], float32: bool) -> None:
        for inputs, rerun in zip(batch if arguments[1:] else [batch], arguments, strict=True):
            outputs = self._call(inputs, rerun, float32)
            with outside_modes():
                seeds = [
                    rerun.seeds.get(path, Seed(None, 1 / max(each.numel(), 1))).like(each) for path, each in outputs
                ]
                failed = [each for _, each in outputs if nonfinite_kind(each) in ("NaN", "Inf")]
                summary = sum(
                    (dense(each).nan_to_num(0, 0, 0).abs().float().sum() for _, each in outputs), torch.zeros(())
                )
            if outputs:
                torch.autograd.backward([each for _, each in outputs], seeds)
            for loss in failed or [summary]:
                on_backward(loss)

    def _call(self, inputs: dict[int | str, Any], rerun: Rerun, float32: bool) -> list[tuple[str, Tensor]]:
        """Return the outputs that the script's loss has used, by their paths."""
        device = self._loop.device
        if rerun.moves_inputs:
            inputs = map_tensors(inputs, lambda _, tensor: tensor.to(device))
        args = [value for key, value in inputs.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in inputs.items() if isinstance(key, str)}
        with outside_modes():
            rerun.random.apply(device)
        with autocast_for(None if float32 else rerun.autocast, device):
            output = self.model.get_submodule(rerun.module)(*args, **kwargs)
        outputs = [(path, each) for path, each in tensors_of(output) if each.requires_grad]
        return [(path, each) for path, each in outputs if path in rerun.seeds] or outputs
