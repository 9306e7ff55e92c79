"""A script that exits while one of gloo's threads is still letting go of a collective's tensor."""

import threading
import time

import torch
import torch.distributed as dist

from tests.support.models import Net, batches, loader, make_trainer

letting_go = threading.Event()


class SlowToGo:
    def __del__(self):
        letting_go.set()
        time.sleep(0.03)  # as when a busy machine gives the core to another process


if __name__ == "__main__":
    trainer = make_trainer(".", devices=2, strategy="ddp", use_distributed_sampler=False)
    trainer.fit(Net(), loader(batches(trainer.global_rank)))
    last = torch.ones(1)
    last.passenger = SlowToGo()
    time.sleep(0.2 * trainer.global_rank)  # so that on rank 0 gloo holds the last reference
    dist.all_reduce(last, async_op=True)
    del last
    letting_go.wait(5)
