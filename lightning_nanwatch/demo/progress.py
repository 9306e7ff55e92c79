"""Progress as plain lines, which leave the pack's messages readable where a progress bar would not."""

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from typing_extensions import override


class EpochLines(Callback):
    """Prints the validation loss and accuracy after each training epoch."""

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = trainer.callback_metrics  # This may be collective, so every rank must read it.
        if trainer.is_global_zero and {"val_loss", "val_accuracy"} <= metrics.keys():
            loss = metrics["val_loss"]
            accuracy = metrics["val_accuracy"]
            print(f"Epoch {trainer.current_epoch}: validation loss {loss:.3f}, accuracy {accuracy:.1%}", flush=True)


class LossLines(Callback):
    """Prints rank 0's training loss.

    Args:
        every: Steps from one line to the next.
    """

    def __init__(self, every: int = 1) -> None:
        self.every = every

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if trainer.is_global_zero and trainer.global_step % self.every == 0:
            print(f"Step {trainer.global_step}: loss {loss.item():.4g}", flush=True)
