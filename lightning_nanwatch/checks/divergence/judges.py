"""All judges of one optimizer's steps, and what a checkpoint keeps of them."""

import math
from typing import Any

from lightning_nanwatch.checks.divergence.alert import Alert
from lightning_nanwatch.checks.divergence.outliers import RankOutliers
from lightning_nanwatch.checks.divergence.rank_spikes import RankSpikes
from lightning_nanwatch.checks.divergence.sentinels import Sentinels
from lightning_nanwatch.checks.divergence.spikes import Spikes, SpikeWarnings
from lightning_nanwatch.records.incident import Incident


class Judges:
    """Holds the judges of one series.

    Args:
        warnings: A run that only warns of spikes has this, and ``spikes`` is then the judge inside it.
    """

    def __init__(
        self, spikes: Spikes, warnings: SpikeWarnings | None, rank_spikes: RankSpikes, outliers: RankOutliers
    ) -> None:
        self.spikes = spikes
        self.warnings = warnings
        self.rank_spikes = rank_spikes
        self.outliers = outliers
        self.sentinels = Sentinels()
        self.alert = Alert()
        self.batch_size = 0.0  # This is the largest so far.
        #: Until this step, the weights are known to have exploded, and so no jump of the loss is blamed on its batch.
        self.diverged_until = -1

    @property
    def held(self) -> list[Incident]:
        """The warnings that wait to see whether their size lasts or recurs."""
        return [*self.rank_spikes.held, *filter(None, [self.warnings.held if self.warnings else None])]

    def release(self, before: float = math.inf) -> list[Incident]:
        """Stop holding back the warnings of the steps before this one."""
        released = self.rank_spikes.release_before(before)
        warnings = self.warnings
        if warnings is not None and warnings.held is not None and (warnings.held.step or 0) < before:
            released += filter(None, [warnings.release()])
        return released

    def state(self) -> dict[str, Any]:
        return {
            "batch_size": self.batch_size,
            "spikes": self.spikes.state(),
            "rank_spikes": self.rank_spikes.state(),
            "outliers": self.outliers.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.batch_size = state["batch_size"]
        self.spikes.restore(state["spikes"])
        self.rank_spikes.restore(state["rank_spikes"])
        self.outliers.restore(state["outliers"])
