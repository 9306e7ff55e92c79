"""After SIGTERM or a stop, a rank exits only if no rank can be at work."""

import os
import signal
import threading
import time
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch.distributed.checkpoint import CheckpointException, FileSystemWriter, save

from lightning_nanwatch import NanWatch
from lightning_nanwatch.comm.heartbeat import Heartbeat
from lightning_nanwatch.liveness import sigterm
from tests.support.accelerators import on
from tests.support.models import Net, batches, fit, hooks
from tests.support.ranks import launch, run_ranks

LONG = 5  # This is well beyond the shortened patience, and the time that it takes to collect the stacks twice.


def terminated(how):
    """A callback with which every rank gets SIGTERM after batch 2, and then calls ``how(trainer)``."""

    def end(trainer, module, outputs, batch, batch_idx):
        if batch_idx == 2:
            sigterm._AFTER_SIGTERM = 1
            os.kill(os.getpid(), signal.SIGTERM)
            how(trainer)

    return hooks(on_train_batch_end=end)


@pytest.mark.slow
def test_a_rank_goes_on_waiting_for_a_slow_checkpoint(tmp_path):
    class Slow(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            time.sleep(LONG)
            super().save_checkpoint(*args, **kwargs)

    def job(rank):
        saving = terminated(lambda trainer: trainer.save_checkpoint(tmp_path / "last.ckpt"))
        with suppress(SystemExit):
            fit(tmp_path, Net(), batches(rank), [NanWatch(), saving], plugins=[Slow()])

    run_ranks(job)
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 3


@pytest.mark.slow
def test_writing_a_sharded_checkpoint_is_work(tmp_path):
    shard = tmp_path / "sharded" / "__1_0.distcp"
    shard.parent.mkdir()
    os.mkfifo(shard)  # Opening it waits for a reader, inside torch's own code, as a slow disk does.

    def job(rank):
        def write(_):
            save({f"part {rank}": torch.ones(4)}, storage_writer=FileSystemWriter(shard.parent, sync_files=False))

        if rank == 0:
            threading.Timer(LONG + 1, shard.read_bytes).start()
        with suppress(SystemExit, CheckpointException):  # A pipe cannot be sought in, so the save itself may fail.
            fit(tmp_path, Net(), batches(rank), [NanWatch(), terminated(write)])
        return time.monotonic()

    began = time.monotonic()
    assert min(run_ranks(job)) > began + LONG


@pytest.mark.slow
def test_ranks_that_wait_for_each_other_exit(tmp_path):
    def job(rank):
        deadlock = terminated(lambda _: dist.recv(torch.zeros(1), 1 - rank))
        fit(tmp_path, Net(), batches(rank), [NanWatch(), deadlock])

    exits = launch(job, timeout=30)
    assert all(each.code for each in exits)
    assert any("got SIGTERM and waits for ranks that cannot come" in each.output for each in exits)


@pytest.mark.parametrize("guilty", [0, 1])
@pytest.mark.slow
def test_a_rank_that_waits_for_its_device_exits_once_its_peer_has_gone(tmp_path, guilty):
    def job(rank):
        from tests.support.standin.collectives import stall

        sigterm._AFTER_SIGTERM = 1

        def start(trainer, module, batch, batch_idx):
            if batch_idx == 3 and rank == guilty:
                time.sleep(LONG)
                (tmp_path / "gone").touch()
                os._exit(7)
            if batch_idx == 3:
                threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGTERM)).start()
                stall()

        callbacks = [NanWatch(), hooks(on_train_batch_start=start)]
        fit(tmp_path, Net(norm=torch.nn.LayerNorm), batches(rank), callbacks, **on("standin"))

    blocked = launch(job, timeout=40)[1 - guilty]
    assert (blocked.code, blocked.error) == (1, None)
    assert f"rank {1 - guilty} got SIGTERM" in blocked.output and (tmp_path / "gone").exists()


def test_a_rank_that_is_at_work_when_another_fails_finishes_that_work(tmp_path):
    def job(rank):
        Heartbeat.GRACE = 0.5

        def end(trainer, module, outputs, batch, batch_idx):
            if batch_idx == 2 and rank == 0:
                time.sleep(LONG)
                (tmp_path / "saved").touch()
            assert (batch_idx, rank) != (2, 1)

        fit(tmp_path, Net(), batches(rank), [NanWatch(), hooks(on_train_batch_end=end)])

    launch(job, timeout=40)
    assert (tmp_path / "saved").exists()
