"""A ``Trainer`` as the ``Loop`` that the engine needs."""

import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanwatch.adapters.lightning.checkpoints import CheckpointGuard
from lightning_nanwatch.adapters.lightning.logs import TrainerLogging
from lightning_nanwatch.adapters.lightning.predictions import unkept_predictions
from lightning_nanwatch.adapters.lightning.purposes import purpose_reader
from lightning_nanwatch.adapters.lightning.step_function import EvaluationStep, TrainingStep, callbacks_of, unwrap
from lightning_nanwatch.adapters.lightning.step_style import step_style
from lightning_nanwatch.adapters.lightning.support import support_for
from lightning_nanwatch.capture.training import Data
from lightning_nanwatch.comm.channel import can_reach_ranks
from lightning_nanwatch.comm.rank_group import Placement, RankGroup
from lightning_nanwatch.engine.loop import Checkpoints, Logging
from lightning_nanwatch.records.progress import Progress
from lightning_nanwatch.records.purpose import Purpose
from lightning_nanwatch.replay.step_function import StepFunction
from lightning_nanwatch.utils.patches import Patches


class TrainerLoop:
    """Implements ``Loop`` for one run. Creating it is collective.

    Args:
        callback: The callback that has started the pack.
        patches: These are undone when the trainer's loop returns.
        lasting: These are undone later, after the callbacks have handled any exception.
    """

    def __init__(self, trainer: Trainer, callback: object, data: Data, patches: Patches, lasting: Patches) -> None:
        self._trainer, self._callback, self._patches, self._lasting = trainer, callback, patches, lasting
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._connected = trainer.world_size > 1 and can_reach_ranks()
        self.model: nn.Module = trainer.lightning_module
        self.wrapped_model: nn.Module = trainer.strategy.model or self.model
        patches.callback(setattr, self, "wrapped_model", self.model)
        self.device, self.data = trainer.strategy.root_device, data
        self.stage: str = getattr(trainer.state.fn, "value", "")
        self.support = support_for(trainer, self._connected)
        self.style = step_style(trainer, lambda: callbacks_of(trainer))
        self.step_function: StepFunction = TrainingStep(trainer.lightning_module)
        # Without a process group each process is watched alone, and so writes to a folder of its own.
        self.logging: Logging = TrainerLogging(trainer, patches, trainer.global_rank > 0 and not self._connected)

    def evaluation_function(self, failing: Callable[[dict[str, Any], Any], list[Tensor]]) -> StepFunction:
        return EvaluationStep(self._trainer.lightning_module, failing)

    def schedules(self) -> list[tuple[Any, float]]:
        steps, configs = self._trainer.estimated_stepping_batches, self._trainer.lr_scheduler_configs
        if not self.style.automatic:  # The user's code steps them, and max_steps counts the steps of every optimizer.
            is_known = self._trainer.max_steps < 0 or len(self.optimizers) == 1
            return [(each.scheduler, steps) for each in configs if is_known]
        return [(each.scheduler, steps / each.frequency) for each in configs if each.interval == "step"]

    def unkept_predictions(self) -> int | None:
        return unkept_predictions(self._trainer)

    def placement(self) -> Placement:
        trainer, strategy = self._trainer, self._trainer.strategy
        rank, world_size = (trainer.global_rank, trainer.world_size) if self._connected else (0, 1)
        shard = (getattr(strategy, "distributed_sampler_kwargs", None) or {}).get("rank", trainer.global_rank)
        timeout = getattr(strategy, "_timeout", None)
        seconds = 1800.0 if timeout is None else timeout.total_seconds()
        return Placement(rank, world_size, self.device, int(shard), seconds, strategy.broadcast(uuid.uuid4().hex))

    def progress(self) -> Progress:
        return Progress(step=self.global_step, epoch=self._trainer.current_epoch)

    @property
    def global_step(self) -> int:
        return self._epoch_loop.global_step

    @property
    def optimizers(self) -> list[Optimizer]:
        return self._trainer.strategy.optimizers

    def all_optimizers(self) -> list[Optimizer]:
        return self.step_function.all_optimizers()

    def unwrap(self, optimizer: Optimizer) -> Optimizer:
        return unwrap(optimizer)

    def batch_place(self) -> tuple[int, bool]:
        return self._epoch_loop.batch_idx, self._epoch_loop._num_ready_batches_reached()

    def is_accumulating(self) -> bool:
        return not self._trainer.strategy.handles_gradient_accumulation and self._trainer.fit_loop._should_accumulate()

    def is_active(self) -> bool:
        return self._callback in callbacks_of(self._trainer)  # The Tuner swaps the callbacks out for its trial steps.

    def window_is_cut_short(self) -> bool:
        # A shorter window on one rank does harm only from Lightning 2.5.2 on, where a broadcast starts each batch.
        in_step = self.style.automatic and hasattr(self._epoch_loop, "_broadcast_sigterm_tensor")
        return in_step and not self._epoch_loop._accumulated_batches_reached()

    def reason_to_end(self) -> str:
        if self._trainer.should_stop and self._trainer.fit_loop._can_stop_early:
            return "should_stop"
        return "max_steps" if 0 <= self._trainer.max_steps <= self.global_step else "data"

    def purpose_reader(self, code: CodeType) -> Callable[[FrameType], Purpose] | None:
        return purpose_reader(code)

    def got_sigterm(self, functions: Iterable[str] = ()) -> bool:
        return self._trainer.received_sigterm or "_sigterm_notifier_fn" in functions

    def guard_checkpoints(self, group: RankGroup, folder: Path, before_each: Callable[[], None]) -> Checkpoints:
        def save_checkpoint(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            before_each()
            original(*args, **kwargs)

        self._patches.wrap(self._trainer, "save_checkpoint", save_checkpoint)
        guard = CheckpointGuard(group, folder, self.support.sharded)
        self._lasting.wrap(self._trainer.strategy, "save_checkpoint", guard.save)
        self._lasting.wrap(self._trainer.strategy, "remove_checkpoint", guard.remove)
        return guard

    def save(self, path: Path) -> None:
        # `trainer.save_checkpoint` ends in a barrier, where the others would wait for ever if rank 0's disk failed.
        strategy = self._trainer.strategy
        type(strategy).save_checkpoint(strategy, self._trainer._checkpoint_connector.dump_checkpoint(False), path)
