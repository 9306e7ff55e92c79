"""Takes BatchNorm statistics from the whole global batch."""

from lightning.pytorch import Trainer
from typing_extensions import override

from lightning_nanwatch.adapters.lightning.sync_batchnorm import synchronize_fit
from lightning_nanwatch.callbacks.base import Part
from lightning_nanwatch.utils.patches import Patches


class SyncBatchNorm(Part):
    """Makes N ranks normalise as one device would on the whole batch, on the CPU as well as on CUDA.

    No layer is replaced, so subclasses keep their behaviour and checkpoints keep their keys. The model is back to
    normal after ``fit``. This changes the maths, so ``NanWatch()`` leaves it off.

    Examples:
        >>> callbacks = [SyncBatchNorm()]
    """

    def __init__(self) -> None:
        super().__init__()

    @override
    def _prepare(self, trainer: Trainer, patches: Patches) -> None:
        if trainer.state.fn == "fit":
            synchronize_fit(trainer, patches)
