"""Computes this rank's own result of a torchmetrics ``Metric``, without changing the user's object."""

import copy
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_nanwatch.compat.metrics import is_metric, make_local
from lightning_nanwatch.replay.replay_mode import ReplayMode
from lightning_nanwatch.utils.batches import tensors_of
from lightning_nanwatch.utils.random_state import random_state_kept

if TYPE_CHECKING:
    from torchmetrics import Metric, MetricCollection

_MOST_VALUES = 32  # A metric with more values than this, such as one for each class, is not drawn.


def has_stock_compute(metric: "Metric | MetricCollection") -> bool:
    parts = [metric, *filter(is_metric, metric.modules())]
    return all(type(each).compute.__module__.startswith("torchmetrics.") for each in parts)


def local_values(
    name: str, metric: "Metric | MetricCollection", device: torch.device, may_rerun: bool = False
) -> dict[str, Tensor]:
    """Compute a copy of the metric with syncing off, and leave the random state as it is.

    A ``compute`` of the user's own may do anything. Unless ``may_rerun``, such a metric gives its states instead.
    The result is empty if the metric has had no update. This raises whatever the copy or its ``compute`` raises.
    """
    parts = {path: each for path, each in metric.named_modules() if is_metric(each)}
    if not any(each.update_called for each in parts.values()):
        return {}
    is_stock = has_stock_compute(metric)
    if not (is_stock or may_rerun):
        return _states(name, parts)
    with random_state_kept(device), _without_warnings():
        local = _local_copy(metric)
        with nullcontext() if is_stock or not dist.is_initialized() else _without_peers():
            return _scalars(name, local.compute())


def _states(name: str, parts: "dict[str, Metric]") -> dict[str, Tensor]:
    values: dict[str, Tensor] = {}
    for path, part in parts.items():
        values |= _scalars(f"{name}/{path}" if path else name, part.metric_state)
    if not values:
        raise ValueError('its states are too large to draw, and its own compute is run only under diagnose="always"')
    return {key: each.clone() for key, each in values.items()}


def _local_copy(metric: "Metric | MetricCollection") -> "Metric | MetricCollection":
    ready: dict[int, object] = {}  # ``deepcopy`` refuses process groups, and tensors that are part of a graph.
    for part in filter(is_metric, metric.modules()):
        ready[id(part.process_group)] = part.process_group
        ready |= {id(each): each.detach().clone() for _, each in tensors_of(vars(part)) if not each.is_leaf}
    local = copy.deepcopy(metric, ready)
    for part in filter(is_metric, local.modules()):
        make_local(part)
    return local


@contextmanager
def _without_peers() -> Iterator[None]:
    """Let nothing in the block reach the other ranks, which may never meet it."""
    mode = ReplayMode(lambda _: None, math.inf, widen=False, is_cut=False, shared=[])
    # Dynamo would never again compile a function that it has met in this mode.
    with torch.compiler.set_stance("force_eager"), mode.running():
        yield
    if mode.saw_collective and dist.get_world_size() > 1:
        raise RuntimeError("its compute communicates with other ranks, so one rank has no value of its own")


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
