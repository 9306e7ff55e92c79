"""What the watch over a job is to do."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.liveness.call_sites import PurposeReader
from lightning_nanwatch.records.finding import Finding
from lightning_nanwatch.records.options import Options

#: This finds what there is to say of an exception that was raised outside a loop.
Explain = Callable[[RankGroup, BaseException], Iterable[Finding]]


@dataclass(frozen=True)
class JobPlan:
    options: Options
    watchdog: Options | None = None
    asks_for_curves: bool = False  # The user wants them written even if the loop has no logger.
    explain: Explain | None = None
    purpose_reader: PurposeReader | None = None  # This knows the collectives of the loop's own framework.
