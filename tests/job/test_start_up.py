"""Hangs before the loop, and ranks that are missing from the rendezvous."""

import os
import time
from datetime import timedelta

import pytest
import torch.distributed as dist
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy

from lightning_nanwatch import NanWatch, read_incidents
from lightning_nanwatch.adapters.lightning import lifetime
from tests.support.models import Net, alarms, batches, fit, hooks, make_trainer, status, the_alarm
from tests.support.ranks import launch, run_ranks
from tests.support.records import line_of


def work(seconds=60):
    time.sleep(seconds)  # the work


class Downloading(Net):
    def prepare_data(self):
        work()


class SlowLogger(CSVLogger):
    @property
    def experiment(self):
        if os.environ["RANK"] == "0":
            work()


@pytest.mark.parametrize("place", ["prepare_data", "logger", "setup"])
@pytest.mark.slow
def test_a_rank_that_keeps_the_others_waiting_is_named_and_ended(tmp_path, place):
    def job(rank):
        slow = hooks(setup=lambda *_, **__: work() if (place, rank) == ("setup", 0) else None)
        options = {"logger": SlowLogger(tmp_path)} if place == "logger" else {}
        model = Downloading() if place == "prepare_data" else Net()
        fit(tmp_path, model, batches(rank), [NanWatch(hang_timeout=2, dirpath=tmp_path), slow], **options)

    assert [each.code for each in launch(job, timeout=30)] == [1, 1]
    incident = the_alarm(tmp_path)
    assert (incident.kind, incident.ranks, incident.stage) == ("hang", [0], "setup")
    assert incident.source == line_of("the work", __file__)
    assert status(tmp_path)["state"] == "stopped"


@pytest.mark.slow
def test_a_wait_between_building_the_trainer_and_calling_it(tmp_path):
    def job(rank):
        dist.init_process_group("gloo")
        make_trainer(tmp_path, [NanWatch(hang_timeout=2)])
        dist.barrier() if rank == 0 else work()

    assert [each.code for each in launch(job, timeout=30)] == [1, 1]
    assert (the_alarm(tmp_path).ranks, the_alarm(tmp_path).source) == ([1], line_of("the work", __file__))


@pytest.mark.slow
def test_a_long_set_up_for_which_nobody_waits_is_no_hang(tmp_path):
    slow = hooks(setup=lambda *_, **__: work(3))
    run_ranks(lambda rank: fit(tmp_path, Net(), batches(rank), [NanWatch(hang_timeout=1.5), slow]))
    assert not alarms(tmp_path)


@pytest.mark.slow
def test_by_default_a_long_wait_in_the_set_up_ends_as_a_note(tmp_path):
    def job(rank):
        during = []

        def setup(*_, **__):
            if rank == 0:
                work(5.5)
                during.append(([each.severity for each in read_incidents(tmp_path)], status(tmp_path)))

        strategy = DDPStrategy(timeout=timedelta(seconds=7))
        fit(tmp_path, Net(), batches(rank), [NanWatch(), hooks(setup=setup)], strategy=strategy)
        return during

    ((severities, record),) = run_ranks(job)[0]
    assert severities == ["warning"]
    assert (record["state"], record["ranks"][0]["source"]) == ("running", line_of("the work", __file__))
    assert [(each.kind, each.severity) for each in read_incidents(tmp_path)] == [("hang", "note")]


@pytest.mark.parametrize(("world", "absent"), [(3, 1), (2, 0)])
@pytest.mark.slow
def test_a_rank_that_never_comes_to_the_rendezvous(tmp_path, world, absent):
    def job(rank):
        lifetime._SKEW = 0
        if rank != absent:
            fit(tmp_path, Net(), batches(rank), [NanWatch(hang_timeout=3, dirpath=tmp_path)])
        return os.environ["MASTER_PORT"]

    exits = launch(job, world, timeout=40)
    assert [each.code for each in exits] == [int(rank != absent) for rank in range(world)]
    incident = the_alarm(tmp_path)
    assert (incident.kind, incident.ranks) == ("hang", [absent])
    present = "ranks 0, 2" if world == 3 else "rank 1"
    waiting = f"Arrived, and waiting at 127.0.0.1:{exits[absent].value}: {present}"
    assert waiting in incident.details["Found"]
    assert "".join(each.output for each in exits).count(f"NanWatch: {waiting}") == 1
    assert status(tmp_path)["ranks"][absent]["state"] == "missing"


@pytest.mark.slow
def test_a_rank_that_comes_late_is_waited_for_and_then_watched(tmp_path):
    def job(rank):
        time.sleep(2.5 * rank)
        slow = hooks(setup=lambda *_, **__: work() if rank else None)
        fit(tmp_path, Net(), batches(rank), [NanWatch(hang_timeout=4), slow])

    launch(job, timeout=40)
    assert (the_alarm(tmp_path).ranks, the_alarm(tmp_path).source) == ([1], line_of("the work", __file__))


def test_a_rank_that_is_killed_in_the_set_up(tmp_path):
    def setup(*_, **__):
        if os.environ["RANK"] == "1":
            time.sleep(1)
            os.kill(os.getpid(), 9)

    launch(lambda rank: fit(tmp_path, Net(), batches(rank), [NanWatch(), hooks(setup=setup)]), timeout=30)
    assert (the_alarm(tmp_path).summary, the_alarm(tmp_path).ranks) == ("A rank has died", [1])
