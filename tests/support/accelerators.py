"""One test body for the stand-in and for CUDA. Call these functions on a rank, and never in the test's own process."""

import os
import warnings
from contextlib import contextmanager

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy

on_each_accelerator = pytest.mark.parametrize("kind", ["standin", pytest.param("cuda", marks=pytest.mark.gpu)])


def on(kind, precision="32-true", **ddp):
    """The trainer's options. Ranks with a GPU each use NCCL, and ranks that must share one use gloo."""
    world = int(os.environ["TEST_WORLD_SIZE"])
    if kind == "standin":
        from tests.support.standin.trainer import trainer_options

        return trainer_options(world, precision, **ddp)
    cards = torch.cuda.device_count()
    devices = [torch.device("cuda", rank % cards) for rank in range(world)]
    strategy = DDPStrategy(parallel_devices=devices, process_group_backend="nccl" if cards >= world else "gloo", **ddp)
    return {"accelerator": "cuda", "strategy": strategy, "devices": min(cards, world), "precision": precision}


def device_of(kind, rank):
    if kind == "standin":
        from tests.support.standin.trainer import DEVICE

        return DEVICE
    return torch.device("cuda", rank % torch.cuda.device_count()) if kind == "cuda" else torch.device(kind)


@contextmanager
def counting_host_syncs(kind):
    """Yields a function that gives the number of host syncs so far."""
    if kind == "standin":
        from tests.support.standin.device import state

        yield lambda: state.host_syncs
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:  # torch's notice about the debug mode itself speaks of "synchronizing operations" too.
            yield lambda: sum("called a synchronizing CUDA operation" in str(each.message) for each in caught)
        finally:
            torch.cuda.set_sync_debug_mode("default")
