"""Stops, or skips, the step at which a NaN or an Inf would reach the model's state."""

from collections.abc import Sequence

from lightning_nanwatch.callbacks.base import PackCallback
from lightning_nanwatch.records.options import Diagnose, PathLike


class FiniteGuard(PackCallback):
    """Checks each rank's loss, gradients, buffers and weights at every step, and names the rank where a fault began.

    Its options are as for ``NanWatch``.

    Examples:
        >>> FiniteGuard(on_nonfinite="skip").settings.on_nonfinite
        'skip'
    """

    _concern = "nonfinite"

    def __init__(
        self,
        on_nonfinite: str = "raise",
        *,
        max_consecutive_skips: int = 10,
        max_skip_share: float = 0.25,
        snapshot_every_n_steps: int = 100,
        max_rollbacks: int = 5,
        checkpoint_on_stop: bool = True,
        diagnose: Diagnose = True,
        diagnosis_timeout: float = 120.0,
        max_bundles: int = 3,
        watch_layers: bool = False,
        dirpath: PathLike | None = None,
        silence: Sequence[str] = (),
        fatal: Sequence[str] = (),
    ) -> None:
        super().__init__(locals())
