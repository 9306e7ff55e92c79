"""What NCCL does to a process: it aborts it at once after a failed kernel, and a minute after a network error."""

import ctypes
import os
import signal
import subprocess
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_nanwatch import NanWatch, read_incidents
from lightning_nanwatch.comm.transfers import abort_collectives
from lightning_nanwatch.compat import distributed
from lightning_nanwatch.liveness import silence
from tests.support.accelerators import on
from tests.support.models import Net, alarms, batches, fit, hooks, status
from tests.support.ranks import launch, run_ranks
from tests.support.records import OnRecords, in_order, records


class Aborted(OnRecords):
    def training_step(self, batch, batch_idx):
        try:
            return -self(batch["x"]).log_softmax(1).gather(1, batch["y"][:, None]).mean().cpu()
        except RuntimeError:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGKILL)).start()
            raise


@pytest.mark.parametrize("guilty", [0, 1])
def test_a_finding_is_on_disk_within_100_ms_of_a_device_assert(tmp_path, guilty):
    data = records(y={36 + guilty: torch.tensor(7)})
    exits = launch(lambda rank: fit(tmp_path, Aborted(), in_order(data, rank), **on("standin")), timeout=40)
    assert exits[guilty].code == -signal.SIGKILL
    first, *later = alarms(tmp_path)
    assert (first.kind, first.ranks, first.step) == ("exception", [guilty], 2) and "device-side assert" in first.summary
    assert [36 + guilty in [sample["index"] for sample in each.samples] for each in later] == [True]


def frozen(seconds):
    subprocess.Popen(["sh", "-c", f"sleep {seconds}; kill -CONT {os.getpid()}"])
    os.kill(os.getpid(), signal.SIGSTOP)


def holding_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


@pytest.mark.parametrize(
    ("guilty", "how", "patience", "pause"),
    [
        (0, frozen, 2, 5),
        (0, holding_the_gil, 2, 5),
        pytest.param(1, frozen, silence._SECONDS, 21, marks=pytest.mark.slow),
        pytest.param(0, frozen, silence._SECONDS, 21, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_silent_rank_is_reported_soon_and_nothing_is_ended(tmp_path, guilty, how, patience, pause):
    def job(rank):
        silence._SECONDS = patience
        seen = []

        def look():
            seen.extend((each.kind, each.severity, each.ranks) for each in alarms(tmp_path))
            seen.append(status(tmp_path)["state"])

        def start(trainer, module, batch, batch_idx):
            if batch_idx == 3:
                how(pause) if rank == guilty else threading.Timer(pause - 1, look).start()

        callbacks = [NanWatch(), hooks(on_train_batch_start=start)]
        return fit(tmp_path, Net(), batches(rank), callbacks, **on("standin")).steps, seen

    assert run_ranks(job)[1 - guilty] == (6, [("hang", "warning", [guilty]), "running"])
    assert [each.severity for each in read_incidents(tmp_path) if each.kind == "hang"] == ["note"]


@pytest.mark.parametrize(("start", "end"), [("_group_start", "_group_end"), ("_start_coalescing", "_end_coalescing")])
def test_all_groups_are_aborted_in_one_call_of_nccl_and_in_one_order(start, end):
    def job(_):
        dist.init_process_group("gloo")
        names = [dist.group.WORLD.group_name, dist.new_group().group_name, dist.new_group().group_name]
        nccl = mock.Mock([start, end, "abort", "supports_coalescing"])
        mock.patch.object(distributed, "backends", return_value=[nccl]).start()
        dist.ProcessGroup.abort = lambda group: nccl.abort(group.group_name)
        abort_collectives()
        aborts = [mock.call.abort(name) for name in reversed(names)]
        return nccl.mock_calls == [getattr(mock.call, start)(), *aborts, getattr(mock.call, end)()]

    assert run_ranks(job) == [True, True]
