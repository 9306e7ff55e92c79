"""Takes back what has been added to a torchmetrics metric."""

from typing import TYPE_CHECKING

from torch import Tensor

from lightning_nanwatch.compat.metrics import rewind

if TYPE_CHECKING:
    from torchmetrics import Metric


class SavedMetric:
    """A copy of a metric's state."""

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
