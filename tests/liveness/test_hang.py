"""Runs that stop moving, on real ranks."""

import ctypes
import faulthandler
import multiprocessing
import os
import signal
import time
from datetime import timedelta
from unittest import mock

import psutil
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from lightning_nanwatch import HangWatchdog, NanWatch, read_incidents
from lightning_nanwatch.checks.curves.collector import CurveCollector
from lightning_nanwatch.liveness import sigterm, watchdog
from lightning_nanwatch.utils.processes import is_running
from tests.support.marks import slow
from tests.support.models import Net, Validated, alarms, batches, dataset, fit, hooks, make_trainer, the_alarm
from tests.support.ranks import launch, run_ranks


def asleep():
    time.sleep(60)


def holding_the_gil():
    ctypes.PyDLL(None).sleep(60)


def killed():
    os.kill(os.getpid(), signal.SIGKILL)


def stuck(guilty, how, at=3):
    def loss(self, batch, batch_idx):
        if (self.global_rank, batch_idx) == (guilty, at):
            how()
        return self.loss(batch)

    return Net(loss)


@pytest.mark.parametrize(
    ("world", "nodes", "guilty", "how"),
    [
        (1, 1, 0, asleep),
        (3, 1, 2, asleep),
        (2, 2, 0, asleep),
        (2, 1, 1, holding_the_gil),
        *slow((2, 1, 0, holding_the_gil)),
    ],
)
def test_a_stuck_rank_is_named_with_its_line_and_nothing_is_left(tmp_path, world, nodes, guilty, how):
    def job(rank):
        def note_workers():
            (tmp_path / "workers").write_text(" ".join(str(each.pid) for each in multiprocessing.active_children()))
            how()

        data = DataLoader(dataset(240), 8, num_workers=1)
        fit(tmp_path, stuck(guilty, note_workers), data, [NanWatch(hang_timeout=2)], num_nodes=nodes)

    assert all(each.code != 0 for each in launch(job, world, timeout=30, nodes=nodes))
    incident = the_alarm(tmp_path)
    assert (incident.kind, incident.ranks, incident.step, incident.action) == ("hang", [guilty], 3, "raise")
    assert incident.source == f"test_hang.py:{how.__code__.co_firstlineno + 1}"
    assert world < 3 or "ranks 0, 1: step 3, batch 3, backward" in incident.message
    time.sleep(0.2)  # for the kill to take effect
    assert not any(is_running(int(pid)) for pid in (tmp_path / "workers").read_text().split())


class Branching(Net):
    def training_step(self, batch, batch_idx):
        self.group = getattr(self, "group", None) or torch.distributed.new_group()
        if (self.global_rank, batch_idx) != (1, 2):
            torch.distributed.all_reduce(torch.ones(1), group=self.group)
        return self.loss(batch)


def test_a_rank_that_skips_a_collective(tmp_path):
    exits = launch(lambda rank: fit(tmp_path, Branching(), batches(rank), [HangWatchdog(1.5)]), timeout=30)
    assert [each.code for each in exits] == [1, 1]
    message = the_alarm(tmp_path).message
    assert "rank 0: step 2, batch 2, forward" in message
    assert "rank 1: step 2, batch 2, backward" in message
    assert f"test_hang.py:{Branching.training_step.__code__.co_firstlineno + 3} in training_step" in message


@pytest.mark.parametrize("guilty", [0, 1])
@pytest.mark.slow
def test_by_default_a_pause_is_a_warning_while_it_lasts_and_then_a_note(tmp_path, guilty):
    def job(rank):
        during = []

        def pause():
            time.sleep(6.5)
            during.extend((each.kind, each.severity, each.ranks, each.action) for each in read_incidents(tmp_path))

        strategy = DDPStrategy(timeout=timedelta(seconds=8))
        return fit(tmp_path, stuck(guilty, pause), batches(rank), strategy=strategy).steps, during

    assert run_ranks(job)[guilty] == (6, [("hang", "warning", [guilty], "warn")])
    assert [(each.kind, each.severity, each.ranks) for each in read_incidents(tmp_path)] == [("hang", "note", [guilty])]


@pytest.mark.slow
def test_a_pause_that_ends_in_the_backends_time_out_stays_a_warning(tmp_path):
    def job(rank):
        strategy = DDPStrategy(timeout=timedelta(seconds=5))
        fit(tmp_path, stuck(1, lambda: time.sleep(8)), batches(rank), strategy=strategy)

    assert all(each.code for each in launch(job))
    assert (alarms(tmp_path)[0].kind, alarms(tmp_path)[0].ranks) == ("hang", [1])


def test_a_lone_rank_that_holds_the_gil_is_ended_with_its_stack(tmp_path):
    def job(_):
        watchdog._HEARTBEAT_BUSY = 0
        fit(tmp_path, stuck(0, holding_the_gil), batches(0), [NanWatch(hang_timeout=1.5)])

    (ended,) = launch(job, 1, timeout=30)
    assert ended.code and "hang_timeout ends it" in ended.output and "in holding_the_gil" in ended.output


@pytest.mark.parametrize(("world", "timeout"), [(1, 100), (2, None)])
def test_the_users_own_faulthandler_timer_still_fires(tmp_path, world, timeout):
    def job(rank):
        with open(tmp_path / f"dump{rank}", "w") as file:
            faulthandler.dump_traceback_later(2, file=file)
            fit(tmp_path, Net(), batches(rank, 2), [NanWatch(hang_timeout=timeout)])
            time.sleep(2.2)
        return psutil.Process().children()

    assert run_ranks(job, world) == [[]] * world
    assert all("Timeout" in (tmp_path / f"dump{rank}").read_text() for rank in range(world))


@pytest.mark.parametrize("broken", ["mmap.mmap", "faulthandler.register", "socket.socketpair"])
@pytest.mark.slow
def test_a_part_that_cannot_start_costs_one_warning_and_not_the_watchdog(tmp_path, broken):
    def job(rank):
        vars(os).pop("memfd_create", None)
        if rank == 0:
            mock.patch(broken, side_effect=OSError("not here")).start()
        fit(tmp_path, stuck(1, asleep), batches(rank), [NanWatch(hang_timeout=2)])

    assert launch(job, timeout=30)[0].output.count("NanWatch warning") == 1
    assert (the_alarm(tmp_path).kind, the_alarm(tmp_path).ranks) == ("hang", [1])


def test_waiting_for_a_rank_that_is_still_moving_is_no_hang(tmp_path):
    class Slow(Validated):
        def validation_step(self, batch, batch_idx):
            time.sleep(0.2)

    run_ranks(
        lambda rank: fit(tmp_path, Slow(), batches(rank), [NanWatch(hang_timeout=1)], val=batches(0, 1 + 16 * rank))
    )
    assert not alarms(tmp_path)


@pytest.mark.slow
def test_the_packs_own_work_at_the_end_is_no_hang(tmp_path):
    def job(rank):
        close = CurveCollector.close
        CurveCollector.close = lambda *args: time.sleep(5 * (rank == 0)) or close(*args)
        fit(tmp_path, Net(), batches(rank), [NanWatch(hang_timeout=2)])

    run_ranks(job)
    assert not alarms(tmp_path)


def test_a_rank_that_has_finished_is_not_the_one_that_hangs(tmp_path):
    def job(rank):
        lingering = hooks(on_train_end=lambda *_: asleep() if rank == 0 else None)
        fit(tmp_path, Net(), batches(rank), [NanWatch(hang_timeout=2), lingering])

    launch(job, timeout=30)
    assert the_alarm(tmp_path).ranks == [0]
    assert "rank 1: has finished its run" in the_alarm(tmp_path).message


@pytest.mark.parametrize(("world", "guilty", "workers"), [(3, 1, 0), (2, 0, 0), (2, 1, 1)])
def test_a_killed_rank_is_named(tmp_path, world, guilty, workers):
    def job(rank):
        make_trainer(tmp_path).fit(stuck(guilty, killed), DataLoader(dataset(240), 8, num_workers=workers))

    assert all(each.code != 0 for each in launch(job, world, timeout=30))
    assert (the_alarm(tmp_path).ranks, the_alarm(tmp_path).summary) == ([guilty], "A rank has died")


@pytest.mark.slow
def test_sigterm_on_one_rank_ends_them_all(tmp_path):
    def job(rank):
        sigterm._AFTER_SIGTERM = 1
        model = stuck(1, lambda: os.kill(os.getpid(), signal.SIGTERM))
        make_trainer(tmp_path).fit(model, DataLoader(dataset(240), 8))

    assert all(each.code != 0 for each in launch(job, timeout=20))
    assert "collective_mismatch" not in [each.kind for each in alarms(tmp_path)]
