"""Progress as plain lines, which leave the pack's messages readable where a progress bar would not."""

from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override


class EpochLines(Callback):
    """Prints the validation loss and accuracy after each training epoch."""

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = trainer.callback_metrics  # may sync, so every rank asks
        if trainer.is_global_zero and {"val_loss", "val_accuracy"} <= metrics.keys():
            loss, accuracy = metrics["val_loss"], metrics["val_accuracy"]
            print(f"Epoch {trainer.current_epoch}: validation loss {loss:.3f}, accuracy {accuracy:.1%}", flush=True)
