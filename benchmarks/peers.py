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
    """The least that can name a rank: one read of each bucket, and one all-reduce beside DDP's last bucket."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        norms: list[torch.Tensor] = []
        self.table = torch.zeros(trainer.world_size, device=pl_module.device)

        def read_and_average(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
            norms.append(bucket.buffer().norm())
            work = dist.all_reduce(bucket.buffer().mul_(1 / trainer.world_size), async_op=True)
            if bucket.is_last():
                self.table.zero_()[trainer.global_rank] = torch.stack(norms).sum()
                self.work = dist.all_reduce(self.table, async_op=True)
                norms.clear()
            return work.get_future().then(lambda done: done.value()[0])

        trainer.model.register_comm_hook(None, read_and_average)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self.work.wait()
        if not self.table.isfinite().all():
            raise FloatingPointError
