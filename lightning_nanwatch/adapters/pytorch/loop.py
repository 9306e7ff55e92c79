"""The user's own loop as the ``Loop`` that the engine needs. It has no evaluation, schedulers or checkpoints."""

import os
import uuid
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_nanwatch.adapters.pytorch.data import PlainData
from lightning_nanwatch.adapters.pytorch.models import Member, Models
from lightning_nanwatch.adapters.pytorch.optimizers import Optimizers
from lightning_nanwatch.adapters.pytorch.rerun import RecordedCalls
from lightning_nanwatch.capture.loop import Loop, StepStyle, Support
from lightning_nanwatch.capture.optimizers import find_optimizers
from lightning_nanwatch.comm.channel import can_reach_ranks
from lightning_nanwatch.comm.rank_group import Placement
from lightning_nanwatch.compat.fsdp import compute_device, is_data_parallel_only, shards_of
from lightning_nanwatch.compat.metrics import SavedMetric, is_metric
from lightning_nanwatch.compat.optimizers import loss_scale
from lightning_nanwatch.engine.capabilities import Dashboards, Metrics, ModelCalls
from lightning_nanwatch.records.folders import Folders
from lightning_nanwatch.records.internal_errors import InternalErrors
from lightning_nanwatch.replay.step_function import StepFunction
from lightning_nanwatch.reporting.delivery import Destination
from lightning_nanwatch.utils.tensors import is_sharded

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
        self._model = model
        self._saved: list[SavedMetric] = []

    def mark(self) -> None:
        self._saved = [SavedMetric(each) for each in self._model.modules() if is_metric(each)]

    def take_back(self) -> None:
        for saved in self._saved:
            saved.restore()


class PlainLoop(Loop):
    """It is observed until ``use_step_function`` is called.

    Args:
        model: The user's one model, or else ``models``.
        is_shared: DDP or FSDP joins all ranks, which then work together. Creating the loop is then collective.
    """

    global_step = 0
    style = StepStyle(automatic=False, user_steps=True, is_observed=True)

    def __init__(
        self,
        model: nn.Module,
        models: Models,
        known: Optimizers,
        data: PlainData,
        support: Support,
        is_shared: bool,
        choose_folders: Callable[[], Folders],
        device: torch.device,
    ) -> None:
        self.models = models
        self.support = support
        self._known = known
        #: These are the models of the current backward pass.
        self.in_pass: list[Member] = []
        # The backward passes of the current step have reached these optimizers, and those have yet to step.
        self._reached: list[weakref.ref[Optimizer]] = []
        self._awaited: WeakSet[Optimizer] = WeakSet()
        placement, folders = (
            _meet(model, device, choose_folders) if is_shared else (Placement(device), choose_folders())
        )
        super().__init__(model, placement, folders, [data, ModelMetrics(model)])
        self.capabilities.append(ModelCalls(RecordedCalls(self)))

    def use_step_function(self, function: StepFunction, optimizer: Optimizer) -> None:
        """From now on the user hands each step over as a function."""
        self.capabilities = [*(each for each in self.capabilities if not isinstance(each, ModelCalls)), function]
        hooks = ["the code between `step` and `ok`"]
        self.style = replace(self.style, automatic=True, user_steps=False, is_observed=False, gradient_hooks=hooks)
        self._awaited.clear()
        self._reached = [weakref.ref(optimizer)]

    def use_scaler(self, scaler: GradScaler | None) -> None:
        if scaler is not self.style.scaler:
            scale = (lambda: None) if scaler is None else partial(loss_scale, scaler)
            self.style = replace(self.style, scaler=scaler, loss_scale=scale)

    @property
    def optimizers(self) -> list[Optimizer]:
        return [each for ref in self._reached if (each := ref()) is not None]

    def all_optimizers(self) -> list[Optimizer]:
        return find_optimizers(self._known.all(), (), self.style.unwrap)

    def note_reached(self, optimizers: list[Optimizer]) -> None:
        self._reached += [ref for each in optimizers if (ref := weakref.ref(each)) not in self._reached]
        self._awaited.update(optimizers)

    def note_stepped(self, optimizer: Optimizer) -> None:
        self._awaited.discard(optimizer)

    def forget_reached(self) -> None:
        self._reached = []
        self._awaited.clear()

    def expects_update(self, optimizer: Optimizer | None = None) -> bool:
        return bool(self._awaited) if optimizer is None else optimizer in self._awaited

    def series_of(self, index: int) -> tuple[int, int]:
        optimizers = self.optimizers
        return self._known.series_of(optimizers[index]) if index < len(optimizers) else (0, 0)

    @property
    def wrappers(self) -> list[DistributedDataParallel]:
        members = self.models.members
        if len(members) == 1 and self.in_pass in (members, []):  # This is asked for some twenty times in a step.
            return [] if (ddp := members[0].wrapper()) is None else [ddp]
        if self.in_pass and self.in_pass[0].wrapper() is None:
            return []
        ordered = dict.fromkeys([*self.in_pass, *members]) if members[1:] else members
        return [ddp for each in ordered if (ddp := each.wrapper()) is not None]

    def unreplicated(self) -> set[str] | None:
        ignored = [each.ignored for each in self.models.members if each.ignored is not None]
        return set().union(*ignored) if ignored else None


def is_sharded_over_all_ranks(model: nn.Module) -> bool:
    """Whether all ranks make every backward pass of this model together. Under pipeline parallelism they do not."""
    meshes: list[Any] = [each for each in (*shards_of(model), *model.parameters()) if is_sharded(each)]
    groups: list[Any] = [each for each in model.modules() if type(each).__name__ == "FullyShardedDataParallel"]
    sizes = [*(each.device_mesh.size() for each in meshes), *(each.process_group.size() for each in groups)]
    return can_reach_ranks() and dist.get_world_size() in sizes


def device_of(model: nn.Module) -> torch.device:
    with InternalErrors().tolerated("ask FSDP for its device", "The device of the parameters is used."):
        if (device := compute_device(model)) is not None:
            return device
    return next((each.device for each in model.parameters() if not each.is_cpu), torch.device("cpu"))


def _meet(model: nn.Module, device: torch.device, choose_folders: Callable[[], Folders]) -> tuple[Placement, Folders]:
    rank = dist.get_rank()
    chosen: list[Any] = [uuid.uuid4().hex, choose_folders() if rank == 0 else None]
    dist.broadcast_object_list(chosen, 0, device=device if device.type == "cuda" else None)
    run_id, folders = chosen
    # Under tensor parallelism some ranks read the same data by design, so no two are taken to have shards of their own.
    may_share_data = any(map(is_sharded, model.parameters())) and not is_data_parallel_only(model)
    placement = placement_from_launcher(device, rank, dist.get_world_size())
    return replace(placement, shard=0 if may_share_data else rank, run_id=run_id), folders


def placement_from_launcher(device: torch.device, rank: int, world_size: int) -> Placement:
    local_rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)
    node_rank = int(os.environ.get("GROUP_RANK") or os.environ.get("NODE_RANK") or os.environ.get("SLURM_NODEID") or 0)
    return Placement(device, rank, world_size, local_rank=local_rank, node_rank=node_rank)
