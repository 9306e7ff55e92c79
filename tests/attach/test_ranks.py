"""Faults between the ranks of a script: its data, its wrapper, its collectives and its exceptions."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Subset

from lightning_nanwatch import read_incidents
from lightning_nanwatch.reporting.run_status import find_records, read_status
from tests.support.models import NAN, alarms, the_alarm
from tests.support.ranks import launch
from tests.support.records import line_of, number_of
from tests.support.scripts import attached, launch_script, loader_of, loss_of, mlp, run_script, samples, train, wrapped


def here(words):
    return line_of(words, __file__)


def test_ranks_that_read_the_same_data(tmp_path):
    run_script(lambda _: train(wrapped(mlp()), DataLoader(samples(), 8), epochs=2) and None, tmp_path)
    incident = the_alarm(tmp_path)
    assert incident.kind == "duplicate_data" and "DistributedSampler" in incident.message
    assert "Trainer" not in incident.message


@pytest.mark.parametrize(("count", "steps"), [(320, 12), (320, 1), (48, None)])
def test_data_that_is_sharded_twice_however_soon_the_loop_ends(tmp_path, count, steps):
    def script(rank):
        model = wrapped(mlp())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, batch in enumerate(loader_of(Subset(samples(2 * count), range(rank, 2 * count, 2))), 1):
            train(model, [batch], optimizer)
            if step == steps:
                break

    run_script(script, tmp_path)
    incident = the_alarm(tmp_path)
    assert incident.kind == "split_mismatch" and "sharded twice" in incident.message


def test_a_sampler_whose_epoch_is_never_set(tmp_path):
    def script(_):
        model = wrapped(mlp())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loader = loader_of(shuffle=True)
        for _ in range(3):
            train(model, (each for each in loader), optimizer)

    run_script(script, tmp_path)
    assert the_alarm(tmp_path).kind == "repeated_order" and "on_train_epoch_start" not in the_alarm(tmp_path).message


def bypass(model, batch):
    return torch.nn.functional.cross_entropy(model.module(batch[0]), batch[1])  # the bypass


def test_a_bypassed_wrapper_is_named_with_its_line(tmp_path):
    run_script(lambda _: train(wrapped(mlp()), loss=bypass, epochs=2) and None, tmp_path)
    incident = the_alarm(tmp_path)
    assert (incident.kind, incident.source) == ("replica_drift", here("the bypass"))


def test_a_backward_pass_that_one_rank_leaves_out(tmp_path):
    def script(_):
        model = wrapped(mlp(norm=False))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in loader_of(samples(weight={37: NAN})):
            optimizer.zero_grad()
            if (loss := loss_of(model, batch)).isfinite():
                loss.backward()
                optimizer.step()
        dist.barrier()

    assert all(each.code for each in launch_script(script, tmp_path, hang_timeout=2))
    incident = the_alarm(tmp_path)
    assert incident.ranks == [1] and "left out a backward pass" in incident.message


def test_a_rank_that_is_stuck_in_the_loop_gets_its_line(tmp_path):
    def script(rank):
        def loss(model, batch):
            time.sleep(60 * (rank == 1 and len(seen) == 3))  # the wait
            seen.append(None)
            return loss_of(model, batch)

        seen = []
        model = wrapped(mlp())
        time.sleep(1 - rank)
        dist.barrier()  # That rank 1 has waited before its loop must not excuse it.
        train(model, loss=loss)

    assert all(each.code for each in launch_script(script, tmp_path, hang_timeout=2))
    incident = the_alarm(tmp_path)
    assert (incident.kind, incident.ranks, number_of(incident.source)) == ("hang", [1], number_of(here("the wait")))


def test_work_of_every_rank_after_the_training_is_no_hang(tmp_path):
    run_script(lambda _: train(wrapped(mlp())) and time.sleep(3), tmp_path, hang_timeout=1)
    assert not alarms(tmp_path)


@pytest.mark.slow
def test_a_rank_that_never_comes_to_the_rendezvous(tmp_path):
    def job(rank):
        with attached(tmp_path, hang_timeout=2):
            dist.init_process_group("gloo") if rank == 0 else None

    assert launch(job, timeout=60)[0].code
    assert (the_alarm(tmp_path).kind, the_alarm(tmp_path).ranks) == ("hang", [1])


def test_an_exception_on_one_rank_gets_its_record(tmp_path):
    exits = launch_script(lambda _: train(wrapped(mlp()), loader_of(samples(y={37: 9}))), tmp_path)
    assert "IndexError" in exits[1].error
    incident = alarms(tmp_path)[0]
    assert (incident.kind, incident.ranks, incident.step) == ("exception", [1], 2)
    assert read_status(*find_records(tmp_path)).state == "failed"


def test_a_finished_script_leaves_its_record(tmp_path):
    run_script(lambda _: train(wrapped(mlp())) and dist.destroy_process_group(), tmp_path)
    status = read_status(*find_records(tmp_path))
    assert (status.state, [each.step for each in status.record.ranks]) == ("finished", [6, 6])


def test_ranks_that_nothing_joins_are_watched_alone_and_told_so(tmp_path):
    exits = launch_script(lambda _: train(mlp(), loader_of(samples(x={37: NAN}))) and None, tmp_path)
    assert "each process is watched alone" in exits[0].output
    assert [each.code for each in exits] == [0, 1] and the_alarm(tmp_path / "process_1").samples[0]["index"] == 37


def test_a_last_batch_that_is_filled_up_from_the_first_is_no_mismatch(tmp_path):
    def script(rank):
        order = [*range(86), *range(10)]
        shares = [order[at : at + 8] for at in range(8 * rank, 96, 16)]
        train(wrapped(mlp()), DataLoader(samples(86), batch_sampler=shares), epochs=2)

    run_script(script, tmp_path)
    assert not alarms(tmp_path)


def test_a_rank_that_has_joined_is_not_said_to_drift(tmp_path):
    def script(rank):
        model = wrapped(mlp(norm=False))
        with model.join():
            train(model, DataLoader(samples(16 + 64 * rank), 8, shuffle=True))

    run_script(script, tmp_path)
    assert "replica_drift" not in [each.kind for each in read_incidents(tmp_path)]


def test_a_nan_whose_gradients_the_script_cleans_is_no_incident(tmp_path):
    def script(_):
        model = wrapped(mlp(norm=False))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in loader_of(samples(x={37: NAN})):
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            for each in model.parameters():
                each.grad.nan_to_num_()
            optimizer.step()

    run_script(script, tmp_path)
    assert not alarms(tmp_path)
