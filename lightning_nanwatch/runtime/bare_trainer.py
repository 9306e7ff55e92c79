"""A one-device trainer that only lends a model what its ``training_step`` expects to find."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from lightning_nanwatch.runtime.patches import Patches


def lightning_of(module: Any) -> Any:
    """The import path of Lightning that this module was built on."""
    standalone = any(each.__module__.startswith("pytorch_lightning") for each in type(module).__mro__)
    return import_module("pytorch_lightning" if standalone else "lightning.pytorch")


@contextmanager
def attached(module: Any, device: torch.device, precision: str, step: int, epoch: int) -> Iterator[None]:
    """The module is as before afterwards, apart from layers that its ``setup`` or ``configure_model`` builds."""
    pl = lightning_of(module)
    with Patches() as undo:
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.INFO)
        # Given the name, Lightning would swap float16 for bfloat16 on the CPU.
        mixed = precision.endswith("-mixed")
        numbers = (
            {"plugins": [pl.plugins.MixedPrecision(precision, device.type)]} if mixed else {"precision": precision}
        )
        strategy = pl.strategies.SingleDeviceStrategy(device)
        trainer = pl.Trainer(accelerator=device.type, devices=1, strategy=strategy, barebones=True, **numbers)
        strategy.connect(module)
        for layer in module.modules():
            if hasattr(layer, "_trainer"):
                undo.set(layer, "_trainer", trainer)
                undo.set(layer, "_device", device)
        trainer.state.fn, trainer.training = pl.trainer.states.TrainerFn.FITTING, True
        loop = trainer.fit_loop
        loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
        loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = step
        loop.epoch_progress.current.processed = loop.epoch_progress.current.completed = epoch
        module.configure_model()
        if next(module.parameters(), None) is None:
            module.setup("fit")
        if not module.automatic_optimization:
            strategy.setup_optimizers(trainer)
        if dist.is_available() and not dist.is_initialized():  # for a step that calls torch.distributed itself
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            undo.callback(dist.destroy_process_group)
        yield
