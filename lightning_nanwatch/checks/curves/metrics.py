"""Computes this rank's own result of a torchmetrics ``Metric``, without changing the user's object."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_nanwatch.compat.metrics import is_metric, make_local

if TYPE_CHECKING:
    from torchmetrics import Metric, MetricCollection

_MOST_VALUES = 32  # A metric with more values than this, such as one for each class, is not drawn.


def local_values(name: str, metric: "Metric | MetricCollection") -> dict[str, Tensor]:
    """Compute a copy of the metric with syncing off. The result is empty if the metric has had no update."""
    local = copy.deepcopy(metric, {id(g): g for m in metric.modules() if (g := getattr(m, "process_group", None))})
    parts = [each for each in local.modules() if is_metric(each)]
    if not any(each.update_called for each in parts):
        return {}
    for each in parts:
        make_local(each)
    with _without_warnings():
        return _scalars(name, local.compute())


@contextmanager
def _without_warnings() -> Iterator[None]:
    """``catch_warnings`` would make Python forget which warnings it has shown, and show the user's again."""
    filters: Any = warnings.filters
    filters.insert(0, ignore_all := ("ignore", None, Warning, None, 0))
    try:
        yield
    finally:
        filters.remove(ignore_all)


def _scalars(name: str, result: object) -> dict[str, Tensor]:
    if isinstance(result, Mapping):
        return {k: v for key, part in result.items() for k, v in _scalars(f"{name}/{key}", part).items()}
    if not isinstance(result, Tensor) or result.numel() > _MOST_VALUES:
        return {}
    values = result.detach().float().flatten()
    return {name: values[0]} if len(values) == 1 else {f"{name}/{index}": each for index, each in enumerate(values)}


class Means:
    """Keeps this rank's weighted means by name. Only ``take`` waits for the device."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[Tensor | float, float]] = {}

    def add(self, name: str, value: Tensor, weight: float) -> None:
        total, count = self._sums.get(name, (0.0, 0.0))
        self._sums[name] = total + value.detach().float().reshape(()) * weight, count + weight

    def take(self) -> dict[str, float]:
        """Return the means so far, and reset them."""
        means = {name: float(total) / count for name, (total, count) in self._sums.items()}
        self._sums = {}
        return means
