"""Keeps this rank's unsynced copy of the logged values and metrics that ``track`` names."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lightning_nanwatch.checks.curves.metrics import Means, has_stock_compute, local_values
from lightning_nanwatch.compat.metrics import is_collection, is_metric

if TYPE_CHECKING:
    from torchmetrics import Metric, MetricCollection


class Tracked:
    """Tracks either training or evaluation. A name is a key of ``self.log``, or the attribute path of a metric."""

    def __init__(self, names: Sequence[str], module: nn.Module, device: torch.device, may_rerun: bool) -> None:
        self._may_rerun = may_rerun
        self._device = device
        self.names = frozenset(names)
        self._metrics: dict[str, Metric | MetricCollection] = {}
        self._recent: dict[str, list[Tensor]] = {}
        self._updates: dict[str, int] = {}
        self._means = Means()
        self._results: dict[str, float] = {}
        self.found: set[str] = set()
        #: This has the first error of each metric that could never be computed, and None for the others.
        self.errors: dict[str, str | None] = {}
        for name in names:
            with suppress(AttributeError):
                if is_metric(metric := module.get_submodule(name)) or is_collection(metric):
                    self._metrics[name] = metric
                    self.found.add(name)
        self.begin()

    def logged(self, name: str, value: Any, weight: float, suffix: str = "") -> None:
        if name not in self.names:
            return
        self.found.add(name)
        name += suffix
        if is_metric(value):
            self._metrics[name] = value
            self._updates[name] = -1
        else:
            self._recent.setdefault(name, []).append(own := value.detach().to(torch.float32, copy=True).reshape(()))
            self._means.add(name, own, weight)

    def begin(self) -> None:
        """Note each metric's update count, so that the metrics which only another loop updates are left out."""
        self._updates = {name: _update_count(metric) for name, metric in self._metrics.items()}

    def _metric_values(self, with_states: bool) -> dict[str, Tensor]:
        fresh = {n: metric for n, metric in self._metrics.items() if _update_count(metric) != self._updates.get(n)}
        values: dict[str, Tensor] = {}
        for name, metric in fresh.items():
            if not (with_states or self._may_rerun or has_stock_compute(metric)):
                continue
            try:
                values |= local_values(name, metric, self._device, self._may_rerun)
                self.errors[name] = None
            except Exception as error:  # A metric may need more samples than this rank has seen so far.
                self.errors.setdefault(name, f"{type(error).__name__}: {error}")
        return values

    def step_values(self, with_metrics: bool) -> dict[str, Tensor]:
        """Return the mean of what was logged since the last call, and each metric's value so far."""
        recent = self._recent
        self._recent = {}
        values = {name: torch.stack([v.to(each[0].device) for v in each]).mean() for name, each in recent.items()}
        return values | (self._metric_values(with_states=False) if with_metrics else {})

    def read_metrics(self) -> None:
        """Read the metrics. Call this before the user or Lightning resets them."""
        self._results = {name: float(value) for name, value in self._metric_values(with_states=True).items()}

    def take(self) -> dict[str, float]:
        """Return the results for a whole pass over the data, and reset them."""
        results = self._results
        self._results = {}
        self._recent = {}
        return results | self._means.take()


def _update_count(metric: "Metric | MetricCollection") -> int:
    return sum(each.update_count for each in metric.modules() if is_metric(each))
