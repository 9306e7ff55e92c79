"""A one-device trainer that never runs. It only provides what a model's ``training_step`` expects to find."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule

from lightning_nanwatch.adapters.lightning.step_function import LENGTHS
from lightning_nanwatch.batchnorm.layers import synchronize_torch_layers
from lightning_nanwatch.compat.distributed import register_fake_backend
from lightning_nanwatch.records.bundle import Bundle
from lightning_nanwatch.utils.patches import Patches

EVALUATIONS = ("validate", "test")


def lightning_of(module: LightningModule) -> ModuleType:
    """Return ``lightning.pytorch`` or ``pytorch_lightning``, whichever this module was built on."""
    standalone = any(each.__module__.startswith("pytorch_lightning") for each in type(module).__mro__)
    return import_module("pytorch_lightning" if standalone else "lightning.pytorch")


def _simulate_rank(strategy: Any, rank: int, world_size: int, undo: Patches) -> None:
    """Give the step the recorded rank and world size. It needs no peers, as the replay answers each collective."""

    def all_gather(tensor: torch.Tensor, group: object = None, sync_grads: bool = False) -> torch.Tensor:
        return torch.stack([tensor if sync_grads else tensor.detach()] * world_size)

    strategy.global_rank = rank
    strategy.world_size = world_size
    if world_size > 1:
        strategy.all_gather = all_gather
    simulate_process_group(rank, world_size, undo)


def simulate_process_group(rank: int, world_size: int, undo: Patches) -> None:
    """The step may call ``torch.distributed`` itself."""
    if dist.is_available() and not dist.is_initialized():
        register_fake_backend()
        undo.callback(setattr, sys, "excepthook", sys.excepthook)
        dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=world_size)
        undo.callback(dist.destroy_process_group)


@contextmanager
def attached(module: LightningModule, device: torch.device, precision: str, bundle: Bundle) -> Iterator[None]:
    """Attach a trainer for the block. Layers that ``setup`` or ``configure_model`` builds remain afterwards."""
    pl = lightning_of(module)
    step = bundle.incident["step"]
    epoch = bundle.incident["epoch"]
    with Patches() as undo:
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.INFO)
        # Pass a plugin, because Lightning turns "16-mixed" into bfloat16 on the CPU.
        mixed = precision.endswith("-mixed")
        dtype = {"plugins": [pl.plugins.MixedPrecision(precision, device.type)]} if mixed else {"precision": precision}
        strategy = pl.strategies.SingleDeviceStrategy(device)
        accelerator = device.type if device.type in ("cuda", "mps") else "cpu"  # Lightning knows no other devices.
        trainer = pl.Trainer(accelerator=accelerator, devices=1, strategy=strategy, barebones=True, **dtype)
        lengths = {name: bundle.trainer[name] for name in LENGTHS if name in bundle.trainer}
        trainer.__class__ = type("Trainer", (pl.Trainer,), lengths)  # Most of the lengths are properties.
        vars(trainer).update(lengths)
        strategy.connect(module)
        for layer in module.modules():
            if hasattr(layer, "_trainer"):
                undo.set(layer, "_trainer", trainer)
                undo.set(layer, "_device", device)
        trainer.state.fn = pl.trainer.states.TrainerFn.FITTING
        trainer.training = True
        loop = trainer.fit_loop
        loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
        loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = step
        loop.epoch_progress.current.processed = loop.epoch_progress.current.completed = epoch
        module.configure_model()
        if next(module.parameters(), None) is None:
            module.setup("fit")
        # Making the optimizers may need the data. An automatically optimized step seldom uses them, so allow failure.
        ignored = (Exception,) if module.automatic_optimization else ()
        with suppress(*ignored), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            strategy.setup_optimizers(trainer)
        if (stage := bundle.incident["stage"]) in EVALUATIONS:
            trainer.state.stage = pl.trainer.states.RunningStage(stage)
        _simulate_rank(strategy, bundle.rank, bundle.incident["world_size"], undo)
        synchronize_torch_layers(module, undo)
        yield
