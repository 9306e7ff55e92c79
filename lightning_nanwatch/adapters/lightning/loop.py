"""A ``Trainer`` as the ``Loop`` that the engine needs."""

import signal
import uuid
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_nanwatch.adapters.lightning.checkpoints import TrainerCheckpoints
from lightning_nanwatch.adapters.lightning.data import TrainerData
from lightning_nanwatch.adapters.lightning.evaluation import TrainerEvaluation
from lightning_nanwatch.adapters.lightning.logs import TrainerDashboards, TrainerLogging, folders_of
from lightning_nanwatch.adapters.lightning.predictions import TrainerPredictions
from lightning_nanwatch.adapters.lightning.step_function import TrainingStep, callbacks_of
from lightning_nanwatch.adapters.lightning.step_style import step_style
from lightning_nanwatch.adapters.lightning.support import support_for
from lightning_nanwatch.capture.loop import BatchPlace, Framework, Loop
from lightning_nanwatch.comm.channel import can_reach_ranks
from lightning_nanwatch.comm.rank_group import Placement
from lightning_nanwatch.engine.capabilities import Schedules
from lightning_nanwatch.replay.step_function import StepFunction
from lightning_nanwatch.utils.patches import Patches


class TrainerLoop(Loop, Schedules, Framework):
    """Creating it is collective.

    Args:
        callback: The callback that has started the pack.
        patches: These are undone when the trainer's loop returns.
        lasting: These are undone later, after the callbacks have handled any exception.
    """

    wrappers: list[DistributedDataParallel] = []

    def __init__(
        self, trainer: Trainer, callback: object, data: TrainerData, patches: Patches, lasting: Patches
    ) -> None:
        self._trainer = trainer
        self._strategy = trainer.strategy
        self._callback = callback
        self._callbacks = list(callbacks_of(trainer))
        self._epoch_loop = trainer.fit_loop.epoch_loop
        is_connected = trainer.world_size > 1 and can_reach_ranks()
        model = trainer.lightning_module
        self.stage = getattr(trainer.state.fn, "value", "")
        self.first_epoch = trainer.current_epoch
        self.support = support_for(trainer, is_connected)
        self.style = step_style(trainer)
        # Without a process group each process is watched alone, and so writes to a folder of its own.
        folders = folders_of(trainer, own_folder=trainer.global_rank > 0 and not is_connected)
        super().__init__(model, _placement(trainer, is_connected), folders)
        self.wrappers = [each for each in [trainer.strategy.model] if isinstance(each, DistributedDataParallel)]
        patches.callback(self.wrappers.clear)  # DDP's buckets are as large as the gradients.

        self.capabilities += [self, data, TrainingStep(model), TrainerLogging(trainer, patches)]
        self.capabilities.append(TrainerCheckpoints(trainer, self.support.sharded, patches, lasting))
        if self.stage == "predict":
            self.capabilities.append(TrainerPredictions(trainer))
        else:
            self.capabilities.append(TrainerEvaluation(trainer, data.indices))
            if not trainer.fast_dev_run:  # type: ignore[attr-defined]
                self.capabilities.append(TrainerDashboards(trainer, patches))

    @property
    def global_step(self) -> int:
        return self._epoch_loop.global_step

    @property
    def optimizers(self) -> list[Optimizer]:
        return self._strategy.optimizers

    @property
    def sharded_root(self) -> nn.Module:
        return (self._trainer.strategy.model or self.model) if self.support.sharded else self.model

    def all_optimizers(self) -> list[Optimizer]:
        return self.get(StepFunction).all_optimizers()

    def is_active(self) -> bool:
        return self._callback in callbacks_of(self._trainer)  # The Tuner swaps the callbacks out for its trial steps.

    def begin_batch(self) -> BatchPlace:
        trainer = self._trainer
        loop = self._epoch_loop
        if callbacks_of(trainer) != self._callbacks:  # A new callback may have hooks that change gradients.
            self._callbacks = list(callbacks_of(trainer))
            self.style = step_style(trainer)
        is_last = loop._num_ready_batches_reached()
        is_accumulated = not self._strategy.handles_gradient_accumulation and trainer.fit_loop._should_accumulate()
        # A shorter window on one rank does harm only from Lightning 2.5.2 on, where a broadcast starts each batch.
        is_in_step = self.style.automatic and hasattr(loop, "_broadcast_sigterm_tensor")
        cuts_window_short = is_last and is_in_step and not loop._accumulated_batches_reached()
        return BatchPlace(loop.batch_idx, is_last, is_accumulated, cuts_window_short)

    def schedules(self) -> list[tuple[Any, float]]:
        steps = self._trainer.estimated_stepping_batches
        configs = self._trainer.lr_scheduler_configs
        if not self.style.automatic:  # The user's code steps them, and max_steps counts the steps of every optimizer.
            is_known = self._trainer.max_steps < 0 or len(self.optimizers) == 1
            return [(each.scheduler, steps) for each in configs if is_known]
        return [(each.scheduler, steps / each.frequency) for each in configs if each.interval == "step"]

    def got_sigterm(self, functions: Iterable[str] = ()) -> bool:
        return self._trainer.received_sigterm or "_sigterm_notifier_fn" in functions

    def keep_sigterm_local(self) -> None:
        """Lightning puts back the program's own handler at its teardown, which a spawned rank never comes to."""
        connector = self._trainer._signal_connector
        launcher = self._trainer.strategy.launcher

        def note_without_broadcast(number: int, _: object) -> None:
            if launcher is not None and not connector.received_sigterm:
                launcher.kill(number)
            connector.received_sigterm = True

        handlers = getattr(signal.getsignal(signal.SIGTERM), "signal_handlers", [])
        handlers[:] = [note_without_broadcast if each == connector._sigterm_notifier_fn else each for each in handlers]


def _placement(trainer: Trainer, is_connected: bool) -> Placement:
    """This is collective."""
    strategy = trainer.strategy
    shard = (getattr(strategy, "distributed_sampler_kwargs", None) or {}).get("rank", trainer.global_rank)
    return replace(placement_of(trainer, is_connected), shard=int(shard), run_id=strategy.broadcast(uuid.uuid4().hex))


def placement_of(trainer: Trainer, has_peers: bool) -> Placement:
    """What is known of a rank before its strategy is set up."""
    placement = Placement(trainer.strategy.root_device, local_rank=trainer.local_rank, node_rank=trainer.node_rank)
    if (timeout := getattr(trainer.strategy, "_timeout", None)) is not None:
        placement = replace(placement, timeout=timeout.total_seconds())
    return replace(placement, rank=trainer.global_rank, world_size=trainer.world_size) if has_peers else placement
