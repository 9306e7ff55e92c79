"""Watches for faults that stay finite: one rank departs from the others, or the loss explodes on all ranks."""

from collections.abc import Sequence

from lightning_nanwatch.callbacks.base import PackCallback
from lightning_nanwatch.records.options import Diagnose, PathLike


class DivergenceMonitor(PackCallback):
    """Reports ``rank_outlier`` and ``loss_spike``, from the numbers that the ranks already exchange.

    Its other options are as for ``NanWatch``.

    Args:
        on_spike: What to do when the loss or the gradient norm jumps on any rank. ``"warn"`` only reports.
            ``"skip"`` drops the step on every rank. ``"raise"`` stops with the state as before the step.
            ``"rollback"`` goes back to an earlier state. Under ``"skip"`` and ``"rollback"``, a size that lasts without
            climbing is accepted as the new level after a few steps.

    Examples:
        >>> DivergenceMonitor(on_spike="skip", fatal=["rank_outlier"]).on_spike
        'skip'
    """

    _concern = "divergence"

    def __init__(
        self,
        on_spike: str = "warn",
        *,
        diagnose: Diagnose = True,
        diagnosis_timeout: float = 120.0,
        max_consecutive_skips: int = 10,
        max_skip_share: float = 0.25,
        dirpath: PathLike | None = None,
        silence: Sequence[str] = (),
        fatal: Sequence[str] = (),
    ) -> None:
        super().__init__(locals())
