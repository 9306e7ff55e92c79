"""Takes BatchNorm statistics from the whole global batch."""

from lightning_nanwatch.callbacks.base import PackCallback


class SyncBatchNorm(PackCallback):
    """Makes N ranks normalise as one device would on the whole batch, on the CPU as well as on CUDA.

    No layer is replaced, so subclasses keep their behaviour and checkpoints keep their keys. The model is back to
    normal after ``fit``. This changes the maths, so ``NanWatch()`` leaves it off.

    Examples:
        >>> callbacks = [SyncBatchNorm()]
    """

    _concern = "batchnorm"

    def __init__(self) -> None:
        super().__init__(locals())
