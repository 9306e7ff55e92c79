"""``guard`` around a loop that calls neither ``step`` nor ``ok``."""

from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_nanwatch import NanWatchError, guard
from tests.support.models import NAN, alarms, curve, same, state_of, the_alarm
from tests.support.ranks import run_ranks
from tests.support.records import line_of
from tests.support.scripts import loader_of, loss_of, mlp, samples, train, wrapped


def guarded(folder, loader=loader_of, loss=loss_of, hands_over=False, **options):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = wrapped(mlp())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    if folder is None:
        return state_of(train(model, loader(), optimizer, loss))
    with guard(model, optimizer, dirpath=folder, **options) as watch:
        for batch in loader():
            optimizer.zero_grad()
            watch.step(loss, batch) if hands_over else loss(model, batch).backward()
            optimizer.step()
    return state_of(model)


def test_a_healthy_loop_is_untouched_and_has_curves(tmp_path):
    assert all(run_ranks(lambda _: same(guarded(None), guarded(tmp_path)))) and not alarms(tmp_path)
    assert list(curve(tmp_path, "rank_1", "nanwatch/train_loss")) == list(range(6))


def test_a_bad_record_gets_its_step_rank_and_index(tmp_path):
    def job(_):
        with suppress(NanWatchError):
            return guarded(tmp_path, lambda: loader_of(samples(320, x={309: NAN})))

    assert run_ranks(job) == [None, None]
    incident = the_alarm(tmp_path)
    assert (incident.step, incident.ranks, incident.world_size, incident.samples[0]["index"]) == (19, [1], 2, 309)


@pytest.mark.parametrize("hands_over", [False, True])
def test_the_data_is_checked(tmp_path, hands_over):
    run_ranks(lambda _: guarded(tmp_path, lambda: DataLoader(samples(), 8), hands_over=hands_over))
    assert the_alarm(tmp_path).kind == "duplicate_data"


def bypass(model, batch):
    return model.module(batch[0]).square().mean()  # the bypass


@pytest.mark.parametrize("hands_over", [False, True])
def test_a_bypassed_wrapper_is_named_with_its_line(tmp_path, hands_over):
    run_ranks(lambda _: guarded(tmp_path, loss=bypass, hands_over=hands_over))
    incident = the_alarm(tmp_path)
    assert (incident.kind, incident.source) == ("replica_drift", line_of("the bypass", __file__))
