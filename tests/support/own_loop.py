"""A plain DDP loop under ``guard``."""

from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lightning_nanwatch import guard
from tests.support.models import Net


@contextmanager
def guarded(folder, group=None, **options):
    """Yield the wrapped model, and a function that trains on one batch. ``group`` has the process group's options."""
    if not dist.is_initialized():
        dist.init_process_group("gloo", **group or {})
    model = DistributedDataParallel(Net())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with guard(model, optimizer, dirpath=folder, **options) as watch:

        def train(batch):
            optimizer.zero_grad()
            watch.step(lambda model, batch: torch.nn.functional.cross_entropy(model(batch[0]), batch[1]), batch)
            if watch.ok():
                optimizer.step()

        yield model, train
