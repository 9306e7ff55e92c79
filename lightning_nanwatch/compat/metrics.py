"""What a torchmetrics ``Metric`` keeps besides its states.

torchmetrics is not imported here. That takes seconds and imports other libraries, and a program may not use it.
"""

import sys
from types import CodeType
from typing import TYPE_CHECKING, TypeGuard

from torch import Tensor

if TYPE_CHECKING:
    from torchmetrics import Metric, MetricCollection


def is_metric(value: object) -> "TypeGuard[Metric]":
    return isinstance(value, getattr(sys.modules.get("torchmetrics"), "Metric", ()))


def is_collection(value: object) -> "TypeGuard[MetricCollection]":
    return isinstance(value, getattr(sys.modules.get("torchmetrics"), "MetricCollection", ()))


def gathers_states(code: CodeType) -> bool:
    """Whether this is the method with which a metric gathers its states from all ranks."""
    return code.co_name == "_sync_dist" and "torchmetrics" in code.co_filename


def rewind(metric: "Metric", update_count: int) -> None:
    """Set the count of updates, and forget the last result."""
    metric._update_count = update_count
    metric._computed = None


def make_local(metric: "Metric") -> None:
    """Make the next ``compute`` start afresh, from this rank's states alone."""
    metric._to_sync = False
    metric.sync_on_compute = False
    metric._computed = None


def is_summed(metric: "Metric", state: str) -> bool:
    return metric._reductions[state] is sys.modules["torchmetrics.utilities.data"].dim_zero_sum


class SavedMetric:
    """A copy of a metric's state, with which what has been added to it can be taken back."""

    def __init__(self, metric: "Metric") -> None:
        self._metric = metric
        self._count = metric.update_count
        # A list only grows, so its length says what it held.
        states = metric.metric_state.items()
        self._states = {name: each.clone() if isinstance(each, Tensor) else len(each) for name, each in states}

    def restore(self) -> None:
        metric = self._metric
        for name, saved in self._states.items():
            setattr(metric, name, saved.clone() if isinstance(saved, Tensor) else getattr(metric, name)[:saved])
        rewind(metric, self._count)
