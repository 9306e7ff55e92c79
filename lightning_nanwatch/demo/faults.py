"""Faults to inject into an otherwise healthy run."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from typing_extensions import override

from lightning_nanwatch.compat.dispatch import TorchDispatchMode


def corrupt(images: Tensor, indices: Iterable[int]) -> Tensor:
    """Return a copy of ``images`` in which each of the given samples has one NaN pixel, at its centre.

    Raises:
        ValueError: If there is no sample with one of the indices.
    """
    images = images.clone()
    height, width = images.shape[-2:]
    for index in indices:
        if not 0 <= index < len(images):
            raise ValueError(f"Cannot corrupt sample {index}: the indices run from 0 to {len(images) - 1}.")
        images[index, ..., height // 2, width // 2] = float("nan")
    return images


class NanLayer(Callback):
    """Stands in for a device that computes wrongly: one layer's output is NaN, on one rank.

    Args:
        layer: The layer's name, as in ``named_modules()``.
        rank: The rank with the fault.
        step: The step at which it begins.
        once: The fault occurs a single time, and not again when the step is rerun.
    """

    def __init__(self, layer: str, rank: int, step: int = 0, once: bool = False) -> None:
        self.layer = layer
        self.rank = rank
        self.step = step
        self.once = once

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        injected = False

        def add_nan(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
            nonlocal injected
            if trainer.global_step < self.step or (self.once and injected):
                return output
            injected = True
            return output + float("nan")

        if trainer.global_rank == self.rank:
            pl_module.get_submodule(self.layer).register_forward_hook(add_nan)


class DriftingLayer(Callback):
    """Stands in for a device that gets one layer more and more wrong: its output grows at each step, on one rank.

    Args:
        layer: The layer's name, as in ``named_modules()``.
        rank: The rank with the fault.
        step: The step at which it begins.
        growth: The output is multiplied by this once more at each step, up to a factor of ``most``.
    """

    def __init__(self, layer: str, rank: int, step: int, growth: float = 1.1, most: float = 20.0) -> None:
        self.layer = layer
        self.rank = rank
        self.step = step
        self.growth = growth
        self.most = most

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        def scale(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
            steps = min(max(trainer.global_step - self.step, 0), math.log(self.most, self.growth))
            return output * self.growth**steps

        if trainer.global_rank == self.rank:
            pl_module.get_submodule(self.layer).register_forward_hook(scale)


class EpochTimer(Callback):
    """Makes a common mistake: it logs each epoch's time on rank 0 alone, and asks for the value to be synced."""

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._began = time.monotonic()

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            pl_module.log("epoch_seconds", time.monotonic() - self._began, sync_dist=True)


class BrokenLink(Callback):
    """Stands in for a link that garbles data: the all-reduce delivers wrong gradients, finite at first.

    Args:
        gain: What arrives is the true mean times this. Below 0, every update makes the loss worse.
        nan_step: From this step on, a NaN arrives too.
    """

    def __init__(self, gain: float = -10.0, nan_step: int = 2) -> None:
        self.gain = gain
        self.nan_step = nan_step

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        def garble(gradients: Tensor) -> None:
            gradients.mul_(self.gain)
            if trainer.global_step >= self.nan_step:
                gradients[0] = float("nan")

        self._link = AlteredAllReduce(garble).__enter__()

    @override
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._link.__exit__(None, None, None)


class AlteredAllReduce(TorchDispatchMode):
    """While it is active, ``alter`` changes the result of each all-reduce in place, beneath DDP and all its hooks."""

    def __init__(self, alter: Callable[[Tensor], object]) -> None:
        super().__init__()
        self._alter = alter

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.c10d.allreduce_.default:
            dist.Work.unbox(result[1]).wait()
            self._alter(args[0][0])
        return result
