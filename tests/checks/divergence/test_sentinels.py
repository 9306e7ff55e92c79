"""A wild value that is in too many records to pass for a rare one."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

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
