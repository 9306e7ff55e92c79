"""Ranks that meet in a file."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lightning_nanwatch import guard
from tests.support.models import the_alarm
from tests.support.ranks import launch, run_ranks


def train(folder, rank, after_step, **options):
    (folder / "meeting").mkdir(exist_ok=True)
    dist.init_process_group("gloo", f"file://{folder}/meeting/store", rank=rank, world_size=2)
    torch.manual_seed(0)  # A chance jump of the loss would make the ranks compare notes in the store.
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with guard(model, optimizer, dirpath=folder / "logs", **options) as watch:
        for step in range(16):
            watch.step(
                lambda model, batch: model(batch).square().mean(),
                torch.randn(64, 2, generator=torch.Generator().manual_seed(2 * step + rank)),
            )
            if watch.ok():
                optimizer.step()
            after_step(step)


def test_the_file_does_not_grow_with_the_heartbeats_and_nothing_is_left_beside_it(tmp_path):
    def job(rank):
        sizes = []

        def wait(step):
            time.sleep(0.6 * (step >= 11))
            sizes.append((tmp_path / "meeting" / "store").stat().st_size)

        train(tmp_path, rank, wait)
        return sizes[14] - sizes[11]

    assert run_ranks(job) == [0, 0]
    assert {each.name for each in (tmp_path / "meeting").iterdir()} <= {"store"}


def test_a_hang_is_still_named(tmp_path):
    launch(lambda rank: train(tmp_path, rank, lambda step: time.sleep(60 * (step * rank == 3)), hang_timeout=2))
    assert (the_alarm(tmp_path / "logs").kind, the_alarm(tmp_path / "logs").ranks) == ("hang", [1])
