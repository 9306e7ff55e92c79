"""The user's own loop as the ``Loop`` that the engine needs. It has no evaluation, schedulers or checkpoints."""

import os
import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_nanwatch.adapters.pytorch.data import PlainData
from lightning_nanwatch.adapters.pytorch.setup import Setup
from lightning_nanwatch.adapters.pytorch.step_function import PlainStep
from lightning_nanwatch.capture.loop import Loop, StepStyle
from lightning_nanwatch.comm.channel import can_reach_ranks
from lightning_nanwatch.comm.rank_group import Placement
from lightning_nanwatch.compat.fsdp import compute_device
from lightning_nanwatch.compat.metrics import is_metric
from lightning_nanwatch.compat.optimizers import loss_scale
from lightning_nanwatch.engine.capabilities import Dashboards, Metrics
from lightning_nanwatch.engine.support import support_of
from lightning_nanwatch.records.folders import Folders
from lightning_nanwatch.records.internal_errors import InternalErrors
from lightning_nanwatch.reporting.delivery import Destination
from lightning_nanwatch.utils.metric_state import SavedMetric

_EVERY_STEP = 200  # By default each of this many first steps is drawn.
_THEN_EVERY = 50


class PlainDashboards(Dashboards):
    def __init__(self, loop: Loop, others: Callable[[], list[Destination]], every: int | None) -> None:
        self._loop = loop
        self._others = others
        self._every = every

    def other_loggers(self) -> list[Destination]:
        return self._others()

    def step(self) -> int:
        return self._loop.global_step

    def is_due(self) -> bool:
        return (self.step() + 1) % (self._every or (1 if self.step() < _EVERY_STEP else _THEN_EVERY)) == 0


class ModelMetrics(Metrics):
    """The pack sees no logged values here, but it does see the model's metrics."""

    def __init__(self, model: nn.Module) -> None:
        self._metrics = [each for each in model.modules() if is_metric(each)]
        self._saved: list[SavedMetric] = []

    def mark(self) -> None:
        self._saved = list(map(SavedMetric, self._metrics))

    def take_back(self) -> None:
        for saved in self._saved:
            saved.restore()


class PlainLoop(Loop):
    """The ranks work together only if DDP or FSDP joins them all. Creating it is then collective."""

    global_step = 0

    def __init__(self, setup: Setup, data: PlainData, choose_folders: Callable[[], Folders]) -> None:
        self._optimizers = [setup.optimizer]
        self.support = setup.reduced or support_of(setup.model)
        scaler = setup.scaler
        self.style = StepStyle(
            gradient_hooks=["the code between `step` and `ok`"],
            scaler=scaler,
            loss_scale=(lambda: None) if scaler is None else partial(loss_scale, scaler),
        )
        device = _device_of(setup.model)
        ddp = setup.wrapped if isinstance(setup.wrapped, DistributedDataParallel) else None
        is_connected = can_reach_ranks() and (
            self.support.sharded or (ddp is not None and ddp.process_group.size() == dist.get_world_size())
        )
        placement, folders = _meet(device, choose_folders) if is_connected else (Placement(device), choose_folders())
        self.function = PlainStep(setup, device)
        super().__init__(
            setup.model, setup.wrapped, placement, folders, [data, self.function, ModelMetrics(setup.model)]
        )

    @property
    def optimizers(self) -> list[Optimizer]:
        return self._optimizers


def _device_of(model: nn.Module) -> torch.device:
    with InternalErrors().tolerated("ask FSDP for its device", "The device of the parameters is used."):
        if (device := compute_device(model)) is not None:
            return device
    return next((each.device for each in model.parameters() if not each.is_cpu), torch.device("cpu"))


def _meet(device: torch.device, choose_folders: Callable[[], Folders]) -> tuple[Placement, Folders]:
    rank = dist.get_rank()
    chosen: list[Any] = [uuid.uuid4().hex, choose_folders() if rank == 0 else None]
    dist.broadcast_object_list(chosen, 0, device=device if device.type == "cuda" else None)
    run_id, folders = chosen
    local_rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)
    node_rank = int(os.environ.get("GROUP_RANK") or os.environ.get("NODE_RANK") or os.environ.get("SLURM_NODEID") or 0)
    placement = Placement(device, rank, dist.get_world_size(), rank, run_id=run_id)
    return replace(placement, local_rank=local_rank, node_rank=node_rank), folders
