"""BatchNorm statistics from the whole global batch."""

from typing import Any

from typing_extensions import override

from lightning_nanwatch.batchnorm import layers as batchnorm
from lightning_nanwatch.callbacks.base import Part
from lightning_nanwatch.engine.session import Session
from lightning_nanwatch.utils.patches import Patches


class SyncBatchNorm(Part):
    """Makes N ranks normalise as one device would on the whole batch, on the CPU as well as on CUDA.

    No layer is replaced: subclasses keep their behaviour, checkpoint keys stay, and the model is plain after ``fit``.
    This changes the maths, so ``NanWatch()`` leaves it off.

    Example:
        >>> callbacks = [SyncBatchNorm()]
    """

    _changes_training = True

    def __init__(self) -> None:
        super().__init__()

    @override
    def _prepare(self, trainer: Any, lasting: Patches) -> None:
        if trainer.state.fn == "fit":
            batchnorm.take_over(trainer, trainer.lightning_module, lasting)

    @override
    def _monitor(self, session: Session) -> None:
        run = session.run
        if session.fitting and run.world_size > 1:
            layers = batchnorm.synchronize(run.module, run.patches)
            if not layers and run.rank == 0:
                run.errors.warn_once("sync", "SyncBatchNorm has no effect, since the model has no BatchNorm layer.")
