"""The other ways in which people look for a NaN, to measure beside ``NanWatch()``."""

from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback


class IsFiniteLoop(Callback):
    """What the forums suggest: test each gradient, then vote."""

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        finite = all(torch.isfinite(each.grad).all() for each in pl_module.parameters() if each.grad is not None)
        vote = torch.tensor(float(not finite), device=pl_module.device)
        dist.all_reduce(vote)
        if vote.item():
            raise FloatingPointError


class MinimalGuard(Callback):
    """The least that can name a rank: one read of each bucket before it is averaged, and one all-reduce."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.norms: list[torch.Tensor] = []

        def read_and_average(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
            self.norms.append(bucket.buffer().norm())
            work = dist.all_reduce(bucket.buffer().mul_(1 / trainer.world_size), async_op=True)
            return work.get_future().then(lambda done: done.value()[0])

        trainer.model.register_comm_hook(None, read_and_average)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        row = torch.zeros(trainer.world_size, device=pl_module.device)
        row[trainer.global_rank], self.norms = torch.stack(self.norms).sum(), []
        dist.all_reduce(row)
        if not row.isfinite().all():
            raise FloatingPointError


class AllReduceAlone(Callback):
    """Checks nothing: the floor for any guard that all-reduces a table as large as ours."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.table = torch.zeros(trainer.world_size, 28, dtype=torch.int32, device=pl_module.device)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        dist.all_reduce(self.table)
