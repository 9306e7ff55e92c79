"""The core promises on CUDA: NCCL with two cards, or two gloo ranks that share one."""

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy

from lightning_nanwatch import NanWatch
from tests.support.faults import corrupt, zeroed
from tests.support.models import Net, alarms, batches, hooks, spoiled, the_alarm
from tests.support.ranks import run_ranks
from tests.support.setups import Kinked, run_setup, three_promises

pytestmark = pytest.mark.gpu


def on_cuda(**options):
    cards = torch.cuda.device_count()
    devices = [torch.device("cuda", rank % cards) for rank in range(2)]
    strategy = DDPStrategy(parallel_devices=devices, process_group_backend="nccl" if cards > 1 else "gloo")
    return {"accelerator": "cuda", "strategy": strategy, "devices": min(cards, 2)} | options


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_the_three_promises(tmp_path, precision):
    def job(rank):
        faulty = spoiled(rank, 1) if precision == "16-mixed" else zeroed(rank)
        three_promises(tmp_path, lambda: (Kinked(), on_cuda(precision=precision)), batches(rank), faulty)

    run_ranks(job)
    assert not alarms(tmp_path / "healthy")
    incident = the_alarm(tmp_path / "faulty")
    assert (incident.ranks, incident.devices[0]["device"][:4], len(incident.samples)) == ([1], "cuda", 1)


def test_a_bad_device_under_dropout(tmp_path):
    def setup():
        return corrupt(Net(dropout=0.5), "head", 1, lambda m: m.global_step >= 2), on_cuda()

    assert the_alarm(tmp_path, lambda rank: run_setup(setup, tmp_path, batches(rank), [NanWatch()])).cause == "device"


def test_one_host_sync_a_step(tmp_path):
    def job(rank):
        import warnings

        def count(watch):
            def toggle(trainer, *_):
                torch.cuda.set_sync_debug_mode("warn" if 10 <= trainer.global_step < 20 else "default")

            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                run_setup(
                    lambda: (Net(), on_cuda()), tmp_path, batches(rank, 22), [*watch, hooks(on_train_batch_end=toggle)]
                )
            return sum("synchronizing" in str(each.message) for each in caught)

        return count([NanWatch()]) - count([])

    assert all(added <= 10 for added in run_ranks(job))
