"""Computes this rank's own result of a torchmetrics ``Metric``, without changing the user's object."""

import copy
import warnings
from collections.abc import Mapping

import torch
from torch import Tensor
from torchmetrics import MeanMetric, Metric, MetricCollection

from lightning_nanwatch.compat.metrics import make_local

_MOST_VALUES = 32  # A metric with more values than this, such as one for each class, is not drawn.


def local_values(name: str, metric: Metric | MetricCollection) -> dict[str, Tensor]:
    """Compute a copy of the metric with syncing off. The result is empty if the metric has had no update."""
    local = copy.deepcopy(metric, {id(g): g for m in metric.modules() if (g := getattr(m, "process_group", None))})
    parts = [each for each in local.modules() if isinstance(each, Metric)]
    if not any(each.update_called for each in parts):
        return {}
    for each in parts:
        make_local(each)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _scalars(name, local.compute())


def _scalars(name: str, result: object) -> dict[str, Tensor]:
    if isinstance(result, Mapping):
        return {k: v for key, part in result.items() for k, v in _scalars(f"{name}/{key}", part).items()}
    if not isinstance(result, Tensor) or result.numel() > _MOST_VALUES:
        return {}
    values = result.detach().float().flatten()
    return {name: values[0]} if len(values) == 1 else {f"{name}/{index}": each for index, each in enumerate(values)}


class Means:
    """Keeps this rank's weighted means by name. It waits for the device only once in 1,024 values of a name."""

    def __init__(self) -> None:
        self._pending: dict[str, list[tuple[Tensor, float]]] = {}
        self._metrics: dict[str, MeanMetric] = {}

    def add(self, name: str, value: Tensor, weight: float) -> None:
        pending = self._pending.setdefault(name, [])
        pending.append((value.detach().to(torch.float32, copy=True).reshape(()), weight))
        if len(pending) >= 1024:
            self._fold(name)

    def _fold(self, name: str) -> None:
        values, weights = zip(*self._pending.pop(name), strict=True)
        with torch.inference_mode():
            if name not in self._metrics:
                self._metrics[name] = MeanMetric(nan_strategy="disable", sync_on_compute=False)
            stacked = torch.stack([value.to(values[0].device) for value in values]).cpu()
            self._metrics[name].update(stacked, torch.tensor(weights, dtype=torch.float32))

    def take(self) -> dict[str, float]:
        """Return the means so far, and reset them."""
        for name in list(self._pending):
            self._fold(name)
        metrics, self._metrics = self._metrics, {}
        with torch.inference_mode():
            return {name: float(metric.compute()) for name, metric in metrics.items()}
