"""Ranks that part in the loop itself, so that their different collectives are only the effect."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_nanwatch import NanWatch, read_incidents
from tests.support.marks import on_recent_lightning
from tests.support.models import Net, Ready, Validated, alarms, batches, fit, loader, the_alarm
from tests.support.own_loop import guarded
from tests.support.ranks import as_script, launch, run_ranks
from tests.support.records import line_of, marked, number_of


class SyncsEachBatch(Validated):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), on_step=True, sync_dist=True)


@pytest.mark.parametrize("lengths", [(3, 5), (4, 2)])
def test_validations_of_unequal_length(tmp_path, lengths):
    def job(rank):
        watch = NanWatch(hang_timeout=2)
        fit(tmp_path, SyncsEachBatch(), batches(rank), [watch], batches(rank, lengths[rank]), max_epochs=2)

    launch(job, timeout=40)
    incident = alarms(tmp_path)[-1]
    assert (incident.kind, incident.stage, incident.epoch) == ("uneven_batches", "validate", 0), incident.message
    assert incident.ranks == [lengths.index(min(lengths))]
    assert f"{lengths[0]} on rank 0; {lengths[1]} on rank 1" in incident.details["Found"]
    assert "pad" not in incident.details["Next"]


def test_they_are_no_fault_without_a_collective_in_each_batch(tmp_path):
    run_ranks(lambda rank: fit(tmp_path, Validated(), batches(rank), val=batches(rank, 2 + 2 * rank), max_epochs=2))
    assert not alarms(tmp_path)


def barrier():
    dist.barrier()


def total():
    dist.all_reduce(torch.ones(1), group=total.group)  # the sum


@pytest.mark.parametrize(("source", "then"), [(list, barrier), (loader, total), (loader, None)])
@pytest.mark.slow
def test_a_rank_that_leaves_its_own_loop_early(tmp_path, source, then):
    def job(rank):
        with guarded(tmp_path, hang_timeout=2) as (_, train):
            total.group = dist.new_group()
            for step, batch in enumerate(source(batches(rank, 8))):
                train(batch)
                if step == 3 + rank:
                    break
            if then is not None:
                then()

    launch(as_script(job), timeout=40)
    incident = the_alarm(tmp_path)
    assert (incident.kind, incident.ranks) == ("uneven_batches", [0])
    assert then is not total or incident.source == line_of("the sum", __file__)
    assert "after 4 batches" in incident.details["Found"] and "broadcast_buffers" not in incident.message


@pytest.mark.slow
def test_an_extra_collective_inside_the_loop_is_still_the_finding(tmp_path):
    def job(rank):
        with guarded(tmp_path, hang_timeout=2) as (_, train):
            total.group = dist.new_group()
            for step, batch in enumerate(loader(batches(rank, 8))):
                train(batch)
                if (step, rank) == (3, 0):
                    total()

    launch(job, timeout=40)
    incident = the_alarm(tmp_path)
    assert (incident.kind, incident.ranks, incident.source) == ("hang", [0], line_of("the sum", __file__))


class Manual(Net):
    def __init__(self):
        super().__init__(norm=torch.nn.LayerNorm)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for _ in range(1 + ((self.global_rank, batch_idx) == (1, 2))):
            self.manual_backward(self.loss(batch))
        self.optimizers().step()
        self.optimizers().zero_grad()


@on_recent_lightning
def test_a_backward_pass_too_many(tmp_path):
    launch(lambda rank: fit(tmp_path, Manual(), batches(rank), [NanWatch(hang_timeout=2)]), timeout=40)
    assert the_alarm(tmp_path).details["Found"] == "Backward passes in one batch: 1 on rank 0; 2 on rank 1"


@pytest.mark.slow
def test_a_rank_that_validates_while_the_other_trains(tmp_path):
    def job(rank):
        watch = NanWatch(hang_timeout=2)
        fit(tmp_path, Validated(), batches(rank), [watch], batches(rank, 2), val_check_interval=2 + rank)

    launch(job, timeout=40)
    assert the_alarm(tmp_path).details["Found"] == "rank 0 began a validation, and rank 1 went on training"


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_a_blocked_loader_gets_no_advice_about_collectives(tmp_path, workers):
    def job(rank):
        class Blocking(Ready):
            def __getitem__(self, index):
                time.sleep(60 * ((rank, index) == (1, 3)))
                return self.items[index]

        data = DataLoader(Blocking(batches(rank)), batch_size=None, num_workers=workers)
        fit(tmp_path, Net(), data, [NanWatch(hang_timeout=2)], use_distributed_sampler=False)

    launch(job, timeout=40)
    incident = the_alarm(tmp_path)
    assert incident.ranks == [1] and "rank 1: step 2, batch 2, loading" in incident.details["Ranks"]
    assert "loader" in incident.details["Next"] and "collective" not in incident.details["Next"]


@pytest.mark.slow
def test_guard_uses_the_time_out_of_the_process_group(tmp_path):
    def job(rank):
        with guarded(tmp_path, {"timeout": timedelta(seconds=5)}) as (_, train):
            for step, batch in enumerate(batches(rank)):
                time.sleep(7 * ((rank, step) == (1, 3)))  # asleep
                train(batch)

    assert all(each.code for each in launch(job, timeout=40))
    incident = the_alarm(tmp_path)
    assert (incident.kind, incident.ranks, number_of(incident.source)) == ("hang", [1], marked("asleep", __file__))


@pytest.mark.slow
def test_a_wait_in_a_group_with_a_longer_time_out_is_no_hang(tmp_path):
    def job(rank):
        with guarded(tmp_path, {"timeout": timedelta(seconds=4)}) as (_, train):
            patient = dist.new_group(timeout=timedelta(hours=2))
            train(batches(rank)[0])
            time.sleep(4.5 * (rank == 0))
            dist.barrier(patient)

    run_ranks(job)
    assert not [each for each in read_incidents(tmp_path) if each.kind == "hang"]
