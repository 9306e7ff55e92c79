"""Whether anything takes care of the predictions that each rank makes."""

from collections.abc import Sized
from typing import Any

from lightning.pytorch import Trainer

from lightning_nanwatch.adapters.lightning.step_function import callbacks_of
from lightning_nanwatch.adapters.lightning.step_style import overrides
from lightning_nanwatch.engine.capabilities import Predictions
from lightning_nanwatch.utils.batches import leaves

_HOOKS = ("on_predict_batch_end", "on_predict_epoch_end", "on_predict_end")


class TrainerPredictions(Predictions):
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def unkept(self) -> int | None:
        loop: Any = self._trainer.predict_loop
        if not loop.return_predictions or all(each is None for _, each in leaves(loop.predictions)):
            return None
        for owner in (self._trainer.lightning_module, *callbacks_of(self._trainer)):
            if hasattr(owner, "write_on_epoch_end") or any(overrides(owner, hook) for hook in _HOOKS):
                return None
        datasets = [getattr(each, "dataset", None) for each in loop._combined_loader.flattened]
        return sum(len(each) for each in datasets if isinstance(each, Sized)) or None
