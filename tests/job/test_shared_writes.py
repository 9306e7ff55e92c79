"""Several ranks that save to one file."""

import fcntl
import io
import os

import torch
import torch.distributed as dist
from torch import save

from lightning_nanwatch import NanWatch
from tests.support.models import Net, alarms, batches, fit, hooks, the_alarm
from tests.support.ranks import run_ranks
from tests.support.records import marked, number_of


def test_after_fit(tmp_path):
    def job(rank):
        fit(tmp_path, Net(), batches(rank))
        save(torch.ones(2), tmp_path / "model.pt")  # after
        dist.barrier()

    incident = the_alarm(tmp_path, job, 3)
    assert (incident.kind, incident.severity, incident.ranks) == ("shared_write", "warning", [0, 1, 2])
    assert (incident.path, number_of(incident.source)) == (str(tmp_path / "model.pt"), marked("after", __file__))


def test_in_every_epoch_through_an_open_file_on_two_of_three_ranks(tmp_path):
    def job(rank):
        def write(trainer, _):
            if rank:
                with open(tmp_path / f"epoch{trainer.current_epoch}.pt", "wb") as file:
                    torch.save(torch.ones(2), file)  # within

        fit(tmp_path, Net(), batches(rank), [NanWatch(), hooks(on_train_epoch_end=write)], max_epochs=3)

    incident = the_alarm(tmp_path, job, 3)
    assert (incident.ranks, number_of(incident.source)) == ([1, 2], marked("within", __file__))


def test_own_files_turns_locks_buffers_and_the_null_device_are_quiet(tmp_path):
    def job(rank):
        fit(tmp_path, Net(), batches(rank), enable_checkpointing=True)
        for target in (tmp_path / f"{rank}.pt", tmp_path / f"{rank}.pt", io.BytesIO(), os.devnull):
            torch.save(torch.ones(2), target)
        for turn in range(2):
            if rank == turn:
                torch.save(torch.ones(2), tmp_path / "in turn.pt")
            dist.barrier()
        with open(tmp_path / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            torch.save(torch.ones(2), tmp_path / "locked.pt")
        dist.barrier()

    run_ranks(job)
    assert not alarms(tmp_path)
