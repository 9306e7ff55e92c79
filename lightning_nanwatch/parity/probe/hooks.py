"""Connects a ``Probe`` to torch, and to each library as the script imports it. Nothing is ever undone."""

import atexit
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, get_worker_info

from lightning_nanwatch.adapters.huggingface import parity as huggingface
from lightning_nanwatch.adapters.lightning import parity as lightning
from lightning_nanwatch.batchnorm.layers import allow_torch_sync_layers
from lightning_nanwatch.compat.loaders import MAKE_ITERATOR, iterator_class
from lightning_nanwatch.parity.probe.devices import Devices
from lightning_nanwatch.parity.probe.group import Group
from lightning_nanwatch.parity.probe.logs import follow_logs
from lightning_nanwatch.parity.probe.order import Order, Role
from lightning_nanwatch.parity.probe.probe import Probe
from lightning_nanwatch.utils.imports import arguments_of, intercept

_SAFE_SCALE = 256.0  # A larger one overflows in the first steps, and not always in the same ones on one rank.
_DIVISIONS = (Tensor.div, Tensor.div_, Tensor.__truediv__, Tensor.__itruediv__, torch.div)


def install(order: Order) -> None:
    probe = Probe(order)
    for seed in (torch.manual_seed, random.seed, np.random.seed):  # Rank 0 then draws the same in every run.
        seed(probe.trace.rank)
    ranks = 1 if order.is_one_rank else order.devices
    devices = Devices(ranks)
    devices.install()
    Group(order, probe.trace, devices.gpus, probe.source, probe.end).install()
    _ScriptsOps(probe).__enter__()
    allow_torch_sync_layers().__enter__()
    _follow_loaders(probe)
    _follow_training(probe)
    follow_logs(probe.log)
    lightning.follow(probe, ranks, devices.gpus)
    huggingface.follow(probe.log, devices.gpus)
    torch.compiler.set_stance("force_eager")
    atexit.register(lambda: probe.end(getattr(sys, "last_value", None)))


def _follow_loaders(probe: Probe) -> None:
    def new(original: Callable[..., None], loader: DataLoader, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        probe.feed.note_loader(loader)

    def reading(ours: Callable[..., Any], original: Callable[..., Any], own: Any) -> Any:
        probe.noise.end()
        with probe.at_work():
            return ours(original, own)

    intercept(DataLoader, "__init__", new)
    intercept(DataLoader, "__len__", probe.feed.length)
    intercept(DataLoader, MAKE_ITERATOR, partial(reading, probe.feed.make_iterator))
    intercept(iterator_class(), "__next__", partial(reading, probe.feed.fetch))


def _follow_training(probe: Probe) -> None:
    def new_optimizer(original: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False
        probe.note_optimizer(optimizer)

    def call(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        run = partial(original, module, *args, **kwargs)
        return run() if get_worker_info() is not None else probe.call(run, module, (args, kwargs))

    def backward(original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        probe.backward(partial(original, tensors, *args, **kwargs), tensors)

    def clip(original: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        with probe.at_work():
            probe.updates.before_clipping(parameters)
        return original(parameters, *args, **kwargs)

    def new_scaler(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(**arguments_of(original, *args, **kwargs) | {"init_scale": _SAFE_SCALE})

    intercept(Optimizer, "__init__", new_optimizer)
    intercept(nn.Module, "__call__", call)
    intercept(torch.autograd, "backward", backward)
    intercept(GradScaler, "__init__", new_scaler)
    for owner in (nn.utils, nn.utils.clip_grad):
        for name in vars(owner).keys() & {"clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"}:
            intercept(owner, name, clip)
    register_optimizer_step_pre_hook(probe.before_step)
    register_optimizer_step_post_hook(probe.after_step)


class _ScriptsOps(TorchFunctionMode):
    """Sees the targets of a script that has no loader, and a loss that is divided by a fixed batch size."""

    def __init__(self, probe: Probe) -> None:
        super().__init__()
        self._probe = probe

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        probe = self._probe
        if probe.inputs.is_open and not probe.is_inside and torch.is_grad_enabled():
            with probe.at_work():
                probe.inputs.meet((args, kwargs), is_of_module=False)
        if func in _DIVISIONS and len(args) == 2 and probe.order.role is Role.ONE and self._is_by_batch_size(*args):
            probe.trace.divides_by_batch_size = True
            args = (args[0], probe.joined_size) if probe.order.scales_batch_size else args
        return func(*args, **(kwargs or {}))

    def _is_by_batch_size(self, loss: Any, divisor: Any) -> bool:
        probe = self._probe
        own = probe.trace.batch_size or (probe.feed.latest.reading.batch_size if probe.feed.latest else 0)
        is_loss = isinstance(loss, Tensor) and loss.numel() == 1
        return is_loss and isinstance(divisor, (int, float)) and divisor == own != probe.joined_size
