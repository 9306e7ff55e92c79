"""Watches for faults that stay finite: one rank departs from the others, or the loss explodes on all ranks."""

from collections.abc import Sequence

from lightning_nanwatch.callbacks.base import PackCallback
from lightning_nanwatch.records.options import Diagnose, PathLike


class DivergenceMonitor(PackCallback):
    """Reports ``rank_outlier`` and ``loss_spike``, from the numbers that the ranks already exchange.

    Args:
        on_spike: What to do when the loss or the gradient norm jumps on any rank. ``"warn"`` only reports.
            ``"skip"`` drops the step on every rank. ``"raise"`` stops with the state as before the step.
            ``"rollback"`` goes back to an earlier state. Under ``"skip"`` and ``"rollback"``, a size that lasts without
            climbing is accepted as the new level after a few steps.
        diagnose: Rerun the batch of a spike that is stopped, skipped or rolled back, to find its sample. ``"always"``
            also reruns outliers and warnings, which suits only a step with no effects outside the module.
        diagnosis_timeout: Seconds that the reruns for one incident may take.
        max_consecutive_skips: More spikes in a row than this stop the run, if the loss is still climbing.
        max_skip_share: The run stops when more than this share of 100 consecutive steps would be skipped.
        dirpath: The folder for incidents. The default is ``nanwatch/`` in the run's log folder, or a new one.
        silence: Kinds of incident that are neither reported nor stop the run.
        fatal: Kinds of incident that stop the run, even as warnings.

    Raises:
        ValueError: If an option has a value that it cannot take.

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
        super().__init__(
            on_spike=on_spike,
            diagnose=diagnose,
            diagnosis_timeout=diagnosis_timeout,
            max_consecutive_skips=max_consecutive_skips,
            max_skip_share=max_skip_share,
            dirpath=dirpath,
            silence=silence,
            fatal=fatal,
        )
