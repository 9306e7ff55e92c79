"""The user's own loop as the ``Loop`` that the engine needs. It has no evaluation, schedulers or checkpoints."""

import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from types import CodeType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torchmetrics import Metric

from lightning_nanwatch.adapters.pytorch.data import PlainData
from lightning_nanwatch.adapters.pytorch.setup import Setup
from lightning_nanwatch.adapters.pytorch.step_function import PlainStep
from lightning_nanwatch.capture.training import Data, StepStyle
from lightning_nanwatch.comm.channel import can_reach_ranks
from lightning_nanwatch.comm.rank_group import Placement, RankGroup
from lightning_nanwatch.engine.loop import Checkpoints, EpochResult, Logging, LogListener
from lightning_nanwatch.engine.support import support_of
from lightning_nanwatch.records.folders import Folders
from lightning_nanwatch.records.progress import Progress
from lightning_nanwatch.replay.step_function import StepFunction
from lightning_nanwatch.reporting.delivery import Destination
from lightning_nanwatch.utils.metric_state import SavedMetric

_EVERY_STEP, _THEN_EVERY = 200, 50  # By default the first 200 steps are drawn, and every 50th after that.


class _NoCheckpoints:
    damaged = False

    def note_spoiled(self, buffers: set[str]) -> None:
        pass

    def step_decided(self, passed: bool) -> None:
        pass

    def close(self) -> None:
        pass


class PlainLogging:
    """Implements ``Logging``. The pack sees no logged values here, but it does see the model's metrics."""

    is_on = True

    def __init__(
        self, loop: "PlainLoop", folders: Folders, others: Callable[[], list[Destination]], every: int | None
    ) -> None:
        self._loop, self.folders, self._others, self._every = loop, folders, others, every
        self._metrics = [each for each in loop.model.modules() if isinstance(each, Metric)]
        self._saved: list[SavedMetric] = []

    def other_loggers(self) -> list[Destination]:
        return self._others()

    def step(self) -> int:
        return self._loop.global_step

    def is_due(self) -> bool:
        return (self.step() + 1) % (self._every or (1 if self.step() < _EVERY_STEP else _THEN_EVERY)) == 0

    def listen(self, listener: LogListener, in_training: bool) -> None:
        pass

    def results(self) -> dict[str, Tensor]:
        return {}

    def epoch_results(self) -> dict[str, EpochResult]:
        return {}

    def mark(self) -> None:
        self._saved = list(map(SavedMetric, self._metrics))

    def take_back(self) -> None:
        for saved in self._saved:
            saved.restore()

    def before_evaluation(self) -> None:
        pass

    def after_evaluation(self) -> None:
        pass


class PlainLoop:
    """Implements ``Loop``. The ranks work together only if DDP or FSDP joins them all."""

    stage = "fit"
    logging: Logging

    def __init__(self, setup: Setup, data: PlainData) -> None:
        self._setup, self.model, self.wrapped_model = setup, setup.model, setup.wrapped
        self.device = next((each.device for each in self.model.parameters() if not each.is_cpu), torch.device("cpu"))
        self.data: Data = data
        self.function = PlainStep(setup, self.device)
        self.step_function: StepFunction = self.function
        self.support = setup.reduced or support_of(self.model)
        ddp = setup.wrapped if isinstance(setup.wrapped, DistributedDataParallel) else None
        self.is_connected = can_reach_ranks() and (
            self.support.sharded or (ddp is not None and ddp.process_group.size() == dist.get_world_size())
        )
        scaler = setup.scaler
        self.style = StepStyle(
            automatic=True,
            user_steps=False,
            has_optimizer=True,
            gradient_hooks=["the code between `step` and `ok`"],
            clips_first=False,
            scaler=scaler,
            loss_scale=(lambda: None) if scaler is None else scaler._get_scale_async,
        )
        self.global_step, self.batch_idx, self.is_last = 0, 0, False

    def from_rank_0(self, value: Any) -> Any:
        """This is collective."""
        values = [value]
        if self.is_connected:
            dist.broadcast_object_list(values, 0, device=self.device if self.device.type == "cuda" else None)
        return values[0]

    def placement(self) -> Placement:
        rank, world_size = (dist.get_rank(), dist.get_world_size()) if self.is_connected else (0, 1)
        timeout = 600.0 if self.device.type == "cuda" else 1800.0  # These are torch's defaults for NCCL and gloo.
        return Placement(rank, world_size, self.device, rank, timeout, self.from_rank_0(uuid.uuid4().hex))

    def progress(self) -> Progress:
        return Progress()

    @property
    def optimizers(self) -> list[Optimizer]:
        return [self._setup.optimizer]

    def all_optimizers(self) -> list[Optimizer]:
        return self.function.all_optimizers()

    def unwrap(self, optimizer: Optimizer) -> Optimizer:
        return optimizer

    def batch_place(self) -> tuple[int, bool]:
        return self.batch_idx, self.is_last

    def is_accumulating(self) -> bool:
        return False

    def evaluation_function(self, failing: Callable[[dict[str, Any], Any], list[Tensor]]) -> StepFunction:
        raise NotImplementedError("the user's own loop shows us no evaluation")

    def schedules(self) -> list[tuple[Any, float]]:
        return []

    def unkept_predictions(self) -> int | None:
        return None

    def is_active(self) -> bool:
        return True

    def window_is_cut_short(self) -> bool:
        return False

    def reason_to_end(self) -> str:
        return "data"

    def purpose_reader(self, code: CodeType) -> None:
        return None

    def got_sigterm(self, functions: Iterable[str] = ()) -> bool:
        return False

    def guard_checkpoints(self, group: RankGroup, folder: Path, before_each: Callable[[], None]) -> Checkpoints:
        return _NoCheckpoints()

    def save(self, path: Path) -> None:
        raise NotImplementedError("only the user knows what a checkpoint of their own loop must hold")
