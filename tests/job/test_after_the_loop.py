"""Hangs and exceptions between runs and after the last, and the valid programs that look like them."""

import gc
import threading
import time
import weakref
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist

from lightning_nanwatch import NanWatch, NanWatchError
from tests.support.accelerators import on
from tests.support.models import (
    OWN,
    Net,
    Validated,
    alarms,
    batches,
    fit,
    hooks,
    loader,
    make_trainer,
    spoiled,
    status,
    the_alarm,
)
from tests.support.own_loop import guarded
from tests.support.ranks import as_script, launch, run_ranks
from tests.support.records import line_of, marked, number_of


def work(seconds=60):
    time.sleep(seconds)  # the work


@pytest.mark.slow
def test_a_rank_that_does_not_come_from_fit_to_test(tmp_path):
    def job(rank):
        trainer = make_trainer(tmp_path, [NanWatch(hang_timeout=2)], **OWN)
        trainer.fit(model := Validated(), loader(batches(rank)))
        if rank == 1:
            work()
        trainer.test(model, loader(batches(rank)))

    assert [each.code for each in launch(as_script(job), timeout=30)] == [1, 1]
    incident = the_alarm(tmp_path)
    assert (incident.kind, incident.ranks, incident.source) == ("hang", [1], line_of("the work", __file__))


@pytest.mark.parametrize("guilty", [0, 1])
@pytest.mark.slow
def test_a_rank_that_tests_alone_while_the_other_exits(tmp_path, guilty):
    def job(rank):
        trainer = make_trainer(tmp_path, **OWN)
        trainer.fit(model := Validated(), loader(batches(rank)))
        if rank == guilty:
            trainer.test(model, loader(batches(rank)))  # alone

    assert launch(as_script(job), timeout=30)[guilty].code
    incident = the_alarm(tmp_path)
    assert (incident.kind, incident.ranks) == ("collective_mismatch", [guilty])
    assert "test and predict on every rank" in incident.details["Next"]
    assert (number_of(incident.source), status(tmp_path)["state"]) == (marked("alone", __file__), "failed")


@pytest.mark.slow
def test_a_rank_that_waits_for_its_device_after_a_collective_of_its_own(tmp_path):
    def job(rank):
        from tests.support.standin.collectives import stall
        from tests.support.standin.device import DEVICE

        fit(tmp_path, Net(), batches(rank), [NanWatch(hang_timeout=2)], **on("standin"))
        if rank == 0:
            stall()
            dist.all_reduce(total := torch.ones(1, device=DEVICE))  # the sum
            total.item()

    assert launch(as_script(job), timeout=30)[0].code == 1
    assert (the_alarm(tmp_path).ranks, number_of(the_alarm(tmp_path).source)) == ([0], marked("the sum", __file__))


@pytest.mark.parametrize(("worker", "destroys"), [(0, False), (1, False), (0, True), (1, True)])
@pytest.mark.slow
def test_a_rank_that_works_alone_is_left_alone(tmp_path, worker, destroys):
    def job(rank):
        fit(tmp_path, Net(), batches(rank), [NanWatch(hang_timeout=1)])
        if destroys:
            dist.destroy_process_group()
        if rank == worker:
            work(3.5)

    exits = launch(as_script(job), timeout=30)
    assert [(each.code, "c10d" in each.output) for each in exits] == [(0, False)] * 2, exits[0].output
    assert (alarms(tmp_path), status(tmp_path)["state"]) == ([], "finished")


@pytest.mark.slow
def test_a_wait_for_a_rank_that_tests_on_one_device_is_no_hang(tmp_path):
    class Slow(Validated):
        def test_step(self, batch, batch_idx):
            time.sleep(0.25)

    def job(rank):
        fit(tmp_path, model := Slow(), batches(rank), [NanWatch(hang_timeout=2)])
        if rank == 0:
            make_trainer(tmp_path, devices=1, strategy="auto").test(model, loader(batches(0, 16)))
        dist.barrier()

    run_ranks(as_script(job))
    assert not alarms(tmp_path)


@pytest.mark.parametrize(("guilty", "delay"), [([1], 0), ([0], 0), ([1], 3.5), ([0, 1], 0)])
@pytest.mark.slow
def test_an_exception_after_fit_is_reported_unless_every_rank_raises_it(tmp_path, guilty, delay):
    def job(rank):
        fit(tmp_path, Net(), batches(rank))
        time.sleep(delay * rank)
        return 1 / (rank not in guilty)  # the error

    exits = launch(as_script(job), timeout=30)
    assert [each.code for each in exits] == [int(rank in guilty) for rank in range(2)]
    expected = [("exception", guilty, marked("the error", __file__))] * (len(guilty) == 1)
    assert [(each.kind, each.ranks, number_of(each.source)) for each in alarms(tmp_path)] == expected
    assert status(tmp_path)["state"] == "failed"


def test_an_exception_in_on_fit_end_on_one_rank(tmp_path):
    launch(lambda rank: fit(tmp_path, Net(), batches(rank), [NanWatch(), hooks(on_fit_end=lambda *_: 1 / (1 - rank))]))
    assert (the_alarm(tmp_path).kind, the_alarm(tmp_path).ranks) == ("exception", [1])


def test_nothing_is_kept_alive_and_a_new_process_group_can_follow(tmp_path):
    def job(rank):
        freed = []
        for number in range(3):
            model = Net()
            watch = NanWatch(on_incident=model.add_module)
            fit(tmp_path / str(number), model, batches(rank), [watch])
            references = weakref.ref(model), weakref.ref(dist.group.WORLD)
            del model, watch
            gc.collect()
            freed.append(references[0]() is None)
            dist.barrier()
            dist.destroy_process_group()
        return freed, [each.name for each in threading.enumerate() if each.name.startswith("nanwatch")]

    assert run_ranks(job) == [([True] * 3, [])] * 2
    assert not alarms(tmp_path)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("loop", ["trainer", "guard"])
def test_nothing_is_kept_alive_after_a_run_that_has_raised(tmp_path, loop, world):
    def run(rank, error, folder, references):
        def end(*_):
            if error is not None:
                raise error

        data = spoiled(rank, 0) if error is None else batches(rank, 3)
        references.append(weakref.ref(data[-1][0]))
        if loop == "trainer":
            references.append(weakref.ref(model := Net()))
            watch = NanWatch(on_incident=lambda _: model, track=["loss"])
            make_trainer(folder, [watch, hooks(on_train_epoch_end=end)], **OWN).fit(model, loader(data))
        else:
            with guarded(folder) as (model, train):
                references.append(weakref.ref(model.module))
                list(map(train, data))
                end()

    def job(rank):
        alive = {}
        for error in (KeyError, SystemExit, torch.OutOfMemoryError, None):
            references = []
            with suppress(error or NanWatchError):
                run(rank, error, tmp_path / getattr(error, "__name__", "stop"), references)
            gc.collect()
            alive[error] = [type(each()).__name__ for each in references if each() is not None]
        return {error: names for error, names in alive.items() if names}

    assert run_ranks(job, world) == [{}] * world


@pytest.mark.slow
def test_the_time_after_a_guard_is_watched_too(tmp_path):
    def job(rank):
        with guarded(tmp_path, hang_timeout=2) as (_, train):
            train(batches(rank)[0])
        dist.barrier() if rank == 0 else work()

    launch(as_script(job), timeout=30)
    assert (the_alarm(tmp_path).ranks, the_alarm(tmp_path).source) == ([1], line_of("the work", __file__))


@pytest.mark.slow
def test_a_later_trainer_brings_its_own_time_out_and_folder(tmp_path):
    def job(rank):
        states = []

        def setup(*_, **__):
            work(4.5 * (rank == 0))
            states.extend(status(tmp_path / name)["state"] for name in ("first", "second") if rank == 0)

        fit(tmp_path / "first", Net(), batches(rank), [NanWatch(hang_timeout=1.5)])
        fit(tmp_path / "second", Net(), batches(rank), [NanWatch(), hooks(setup=setup)])
        return states

    assert run_ranks(job)[0] == ["finished", "running"]
    assert not alarms(tmp_path)


@pytest.mark.slow
def test_a_later_trainer_without_the_pack_is_not_ended(tmp_path):
    def job(rank):
        fit(tmp_path, Net(), batches(rank), [NanWatch(hang_timeout=1.5)])
        return fit(tmp_path, Net(), batches(rank), [hooks(setup=lambda *_, **__: work(4 * (rank == 0)))]).steps

    assert (run_ranks(job), alarms(tmp_path)) == ([6, 6], [])


@pytest.mark.slow
def test_a_checkpoint_that_one_rank_saves_while_the_other_works_is_named(tmp_path):
    def job(rank):
        trainer = make_trainer(tmp_path, [NanWatch(hang_timeout=2)], **OWN)
        trainer.fit(Net(), loader(batches(rank)))
        trainer.save_checkpoint(tmp_path / "last.ckpt") if rank == 0 else work()

    launch(job, timeout=30)
    assert "rank 0: barrier for trainer.save_checkpoint" in the_alarm(tmp_path).details["Calls"]
