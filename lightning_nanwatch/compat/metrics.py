"""What a torchmetrics ``Metric`` keeps besides its states."""

from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_sum

#: This method of a metric gathers its states from all ranks.
SYNC = "_sync_dist"


def rewind(metric: Metric, update_count: int) -> None:
    """Set the count of updates, and forget the last result."""
    metric._update_count = update_count
    metric._computed = None


def make_local(metric: Metric) -> None:
    """Make the next ``compute`` start afresh, from this rank's states alone."""
    metric._to_sync = False
    metric.sync_on_compute = False
    metric._computed = None


def is_summed(metric: Metric, state: str) -> bool:
    return metric._reductions[state] is dim_zero_sum
