"""Each rank's layers, learning rate and memory. They do not fit into the table, and reach rank 0 through the store.

A rank leaves its latest points there at each logged step, without waiting. Rank 0 fetches them at the next table, which
shows that every rank has got that far.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping

import numpy as np
import psutil
import torch
from torch import Tensor

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.layers.history import GRADIENT

LAYERS = "nanwatch_layers/grad_norm/"
_RATES = "learning rates"
_MOST_GROUPS = 8
_FEW_LAYERS = 4

OwnPoint = tuple[int, int, dict[str, float]]  # These are the step, the other loggers' step, and the values by tag.


def few(values: dict[str, float]) -> dict[str, float]:
    """What another logger gets: the first learning rate, the memory, and a few layers from the first to the last."""
    layers = [tag for tag in values if tag.startswith(LAYERS)]
    spread = np.unique(np.linspace(0, len(layers) - 1, min(len(layers), _FEW_LAYERS)).round().astype(int))
    tags = ["nanwatch/learning_rate", "nanwatch/memory", *(layers[index] for index in spread)]
    return {tag: values[tag] for tag in tags if tag in values}


class OwnValues:
    def __init__(self, context: Context) -> None:
        self._loop = context.loop
        self._group = context.group
        self._layers = context.layers
        self._has_own_run = context.group.world_size <= context.options.max_rank_runs
        self._label = f"own values/{context.loop.placement.run_id}"
        self._process = psutil.Process()
        self._rates: list[float | None] = []  # A rate that is on the device is None until the table has come.
        self._latest: deque[OwnPoint] = deque(maxlen=4)
        self._sent = 0
        self._fetched: dict[int, int] = {}

    def note_rates(self, step: Step, local: dict[str, Tensor]) -> None:
        optimizers = self._loop.optimizers[step.optimizer_index :][:1]
        rates = [group.get("lr") for optimizer in optimizers for group in optimizer.param_groups[:_MOST_GROUPS]]
        tensors = [each.detach().reshape(1).float() for each in rates if isinstance(each, Tensor)]
        if tensors:
            local[_RATES] = torch.cat([each.to(self._loop.device, non_blocking=True) for each in tensors])
        self._rates = [None if isinstance(each, Tensor) else math.nan if each is None else each for each in rates]

    def send(self, step: Step, loggers_step: int, local: Mapping[str, np.ndarray]) -> OwnPoint | None:
        """Leave this step's point for rank 0. On rank 0, return it."""
        rank = self._group.rank
        if rank and not (self._has_own_run or self._layers.is_named):
            return None
        point = step.number, loggers_step, self._values(step, local)
        if rank == 0:
            return point
        self._sent += 1
        self._latest.append(point)
        self._group.leave_latest(self._label, (self._sent, list(self._latest)))
        return None

    def _values(self, step: Step, local: Mapping[str, np.ndarray]) -> dict[str, float]:
        read = iter(local.get(_RATES, ()))
        values = {"nanwatch/memory": self._memory() / 2**20}
        for index, rate in enumerate(self._rates):
            tag = "nanwatch/learning_rate" + f"/group_{index}" * bool(index)
            tag += f"/optimizer_{step.series}" * bool(step.series)
            values[tag] = float(next(read, math.nan) if rate is None else rate)
        if (latest := self._layers.history(step).latest(GRADIENT)) is not None and latest[0] == step.number:
            names, norms = latest[1]
            values |= {LAYERS + name: norm for name, norm in zip(names, norms.tolist(), strict=True)}
        return {tag: value for tag, value in values.items() if not math.isnan(value)}

    def _memory(self) -> int:
        device = self._loop.device
        return torch.cuda.memory_allocated(device) if device.type == "cuda" else self._process.memory_info().rss

    def fetch(self, ranks: list[int]) -> Iterator[tuple[int, OwnPoint]]:
        """On rank 0, yield each of these ranks' points that has not been yielded before."""
        for rank, (sent, points) in self._group.read_latest(self._label, [each for each in ranks if each]).items():
            new = sent - self._fetched.get(rank, 0)
            self._fetched[rank] = sent
            yield from ((rank, point) for point in points[max(len(points) - new, 0) :])
