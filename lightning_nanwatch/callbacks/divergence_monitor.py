"""Watches for faults that stay finite: one rank departs from the others, or the loss explodes on all ranks."""

from collections.abc import Sequence
from typing import Any

from typing_extensions import override

from lightning_nanwatch.callbacks.base import Part
from lightning_nanwatch.callbacks.options import PathLike, require_action, require_diagnose, require_limits
from lightning_nanwatch.engine.settings import Diagnose


class DivergenceMonitor(Part):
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

    _check = "divergence"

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
        super().__init__(dirpath, silence, fatal)
        require_action("on_spike", on_spike, ("warn", "skip", "raise", "rollback"))
        require_diagnose(diagnose)
        require_limits(max_consecutive_skips, max_skip_share, diagnosis_timeout)
        self.on_spike, self.diagnose, self.diagnosis_timeout = on_spike, diagnose, diagnosis_timeout
        self.max_consecutive_skips, self.max_skip_share = max_consecutive_skips, max_skip_share

    @override
    def _options(self) -> dict[str, Any]:
        names = ("on_spike", "diagnose", "diagnosis_timeout", "max_consecutive_skips", "max_skip_share")
        return {name: getattr(self, name) for name in names}
