"""Synced BatchNorm for the length of a fit."""

from collections.abc import Callable

import torch.distributed as dist
from lightning.pytorch import Trainer

from lightning_nanwatch.batchnorm.layers import allow_torch_sync_layers, synchronize, synchronize_torch_layers
from lightning_nanwatch.records.console import logger
from lightning_nanwatch.utils.patches import Patches


def synchronize_fit(trainer: Trainer, patches: Patches) -> None:
    """Call this before the strategy wraps the model. Closing ``patches`` undoes it."""
    model = trainer.lightning_module
    strategy = trainer.strategy
    # Lightning must not convert the layers. A user's own LayerSync plugin stays, because it may choose process groups.
    if type(getattr(strategy, "_layer_sync", None)).__name__ == "TorchSyncBatchNorm":
        patches.set(strategy, "_layer_sync", None)

    def configure_ddp(original: Callable[[], None]) -> None:
        with allow_torch_sync_layers():
            original()
        if trainer.world_size == 1:
            synchronize_torch_layers(model, patches)

    def run(original: Callable[[], object]) -> object:
        with Patches() as layers:
            is_shared = trainer.world_size > 1 and dist.is_initialized()
            if is_shared and not synchronize(model, layers) and trainer.is_global_zero:
                logger.warning("NanWatch warning: SyncBatchNorm has no effect, since the model has no BatchNorm layer.")
            return original()

    if hasattr(strategy, "configure_ddp"):
        patches.wrap(strategy, "configure_ddp", configure_ddp)
    patches.wrap(trainer, "_run_stage", run)
