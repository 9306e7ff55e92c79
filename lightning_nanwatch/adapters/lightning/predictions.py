"""Whether anything takes care of the predictions that each rank makes."""

from collections.abc import Sized

from lightning.pytorch import Trainer

from lightning_nanwatch.adapters.lightning.step_function import callbacks_of
from lightning_nanwatch.adapters.lightning.step_style import overrides
from lightning_nanwatch.utils.batches import leaves

_HOOKS = ("on_predict_batch_end", "on_predict_epoch_end", "on_predict_end")


def unkept_predictions(trainer: Trainer) -> int | None:
    """The number of samples to predict, if each rank returns its results and no hook is there to take them."""
    loop = trainer.predict_loop
    if not loop.return_predictions or all(each is None for _, each in leaves(loop.predictions)):
        return None
    for owner in (trainer.lightning_module, *callbacks_of(trainer)):
        if hasattr(owner, "write_on_epoch_end") or any(overrides(owner, hook) for hook in _HOOKS):
            return None
    datasets = [getattr(each, "dataset", None) for each in loop._combined_loader.flattened]  # type: ignore[union-attr]
    return sum(len(each) for each in datasets if isinstance(each, Sized)) or None
