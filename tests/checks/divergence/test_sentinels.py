"""A wild value that is in too many records to pass for a rare one."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, default_collate

from lightning_nanwatch import NanWatch
from tests.support.models import Net, alarms, fit, samples
from tests.support.ranks import run_ranks
from tests.support.records import in_order, named

COUNT = 4800
MISSING = np.random.default_rng(0).choice(COUNT, COUNT // 200, replace=False).tolist()


def train(folder, rank, world, change, **options):
    x, _ = samples(COUNT)
    y = 5 + 2 * x[:, 0]
    change(y)
    model = Net(lambda self, batch, _: F.mse_loss(self(batch[0])[:, 0], batch[1]), norm=nn.Identity)
    data = in_order(list(zip(x, y, strict=True)), rank, world, 32)
    fit(folder, model, data, [NanWatch(**options)])


@pytest.mark.parametrize(("world", "value"), [(1, -999), (2, -999), (2, -150), (3, 9999)])
def test_sentinel_targets_in_half_a_percent_of_the_records_are_reported(tmp_path, world, value):
    run_ranks(
        lambda rank: train(tmp_path, rank, world, lambda y: y.index_fill_(0, torch.tensor(MISSING), value)), world
    )
    found = [each for each in alarms(tmp_path) if f"holds {value}" in each.details.get("Value", "")]
    assert found and {index for each in found for index, _ in named(each)} <= set(MISSING)


@pytest.mark.slow
def test_their_steps_go_on_being_skipped(tmp_path):
    def job(rank):
        change = lambda y: y.index_fill_(0, torch.tensor(MISSING), -999)  # noqa: E731
        train(tmp_path, rank, 2, change, on_spike="skip", max_skip_share=1)

    run_ranks(job)
    late = {index // 64 for index in MISSING if index // 64 >= 20}
    assert {each.step for each in alarms(tmp_path) if each.action == "skip" and each.step >= 20} == late


def test_targets_with_a_heavy_tail_are_no_sentinels(tmp_path):
    tail = torch.from_numpy(np.random.default_rng(0).lognormal(0, 1.2, COUNT)).float()
    run_ranks(lambda rank: train(tmp_path, rank, 2, lambda y: y.mul_(tail)))
    assert not alarms(tmp_path)


@pytest.mark.parametrize("collate", [None, lambda rows: default_collate(rows)])
def test_the_largest_record_of_a_tail_is_no_sentinel_for_coming_in_each_epoch(tmp_path, collate):
    x, _ = samples(640)
    y = torch.from_numpy(np.random.RandomState(1).lognormal(0, 1.5, 640)).float()
    model = Net(lambda self, batch, _: F.mse_loss(self(batch[0])[:, 0], batch[1]), norm=nn.Identity)
    fit(tmp_path, model, DataLoader(list(zip(x, y, strict=True)), 32, True, collate_fn=collate), max_epochs=15)
    assert not [each for each in alarms(tmp_path) if "wild value" in each.summary]


def test_samples_that_stand_out_in_different_fields_are_candidates(tmp_path):
    x, _ = samples(800)
    rows = [{"x": each, "y": each[0].clone(), "bytes": 1000 + at % 50} for at, each in enumerate(x)]
    rows[601]["bytes"], rows[603]["y"] = 10**9, torch.tensor(9e3)
    model = Net(lambda self, batch, _: F.mse_loss(self(batch["x"])[:, 0], batch["y"]), norm=nn.Identity)
    fit(tmp_path, model, DataLoader(rows, 8))
    assert [(each["index"], each["candidate"]) for each in alarms(tmp_path)[0].samples] == [(601, True), (603, True)]
