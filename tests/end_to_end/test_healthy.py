"""Healthy runs: no error, no warning, and the same bits and random state as without the pack."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

from lightning_nanwatch import BatchSplitCheck, FiniteGuard, NanWatch, RankCurves
from tests.support.models import INF, NAN, Net, Validated, alarms, batches, dataset, fit, same, samples
from tests.support.ranks import launch


def shuffled(rank):
    data = DataLoader(dataset(100), 8, shuffle=True)
    return Validated(dropout=0.2), data, {"val": DataLoader(dataset(31, 1), 8), "num_sanity_val_steps": 2}


def unshuffled(rank):
    return Net(), DataLoader(dataset(), 8), {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}


def scaler_finding_its_scale(rank):
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**40))
    return Net(), batches(rank, 16), {"plugins": [plugin]}


def nan_for_no_label(rank):
    def loss(self, batch, _):
        x, target, mask = batch
        known = ~target.isnan()
        return F.mse_loss((self(x) + mask).softmax(1)[:, 0][known], target[known])

    mask = torch.tensor([0, 0, -INF]).expand(8, 3)
    return Net(loss), [(x, y.float().masked_fill(torch.arange(8) < 3, NAN), mask) for x, y in batches(rank)], {}


def infinite_buffers(rank):
    def loss(self, batch, _):
        if self.lazy is None:
            self.lazy = torch.full((3, 3), -INF).triu(1)
        return F.cross_entropy(self.observer(self(batch[0])) + self.mask[2] + self.low[2] + self.lazy[2], batch[1])

    model = Net(loss)
    model.register_buffer("mask", torch.full((3, 3), -INF).triu(1))
    model.register_buffer("low", torch.full((3, 3), torch.finfo().min).triu(1))
    model.register_buffer("best", torch.tensor(INF))
    model.register_buffer("lazy", None)
    model.observer = torch.ao.quantization.PerChannelMinMaxObserver(ch_axis=1)
    model.idle_observer = torch.ao.quantization.MinMaxObserver()
    return model, batches(rank), {}


def somewhat_unequal_sizes(rank):
    def loss(self, batch, _):
        return F.cross_entropy(self(batch[0].mean(1)), batch[1])

    sizes = [8 + 2 * rank] * 7 + [2 + 3 * rank]
    data = [samples(size, 100 * rank + index) for index, size in enumerate(sizes)]
    return Net(loss), [(x[:, None].repeat(1, 3 + rank, 1), y) for x, y in data], {}


@dataclass
class Record:
    x: torch.Tensor
    y: torch.Tensor
    extras: dict


def mixed_contents(rank):
    constant = {"positions": torch.arange(8), "mask": torch.ones(8, 4), "names": ["a"] * 8, "nothing": None}
    data = [Record(x, y, constant | {"graph": torch.eye(8).to_sparse()}) for x, y in batches(rank)]
    return Net(lambda self, batch, _: self.loss((batch.x, batch.y))), data, {}


def no_tensor_at_all(rank):
    data = [{"seed": 100 * rank + index, "name": "same"} for index in range(6)]
    return Net(lambda self, batch, _: self.loss(samples(8, batch["seed"]))), data, {}


def placeholder_batches(rank):
    return Net(lambda self, *_: self.loss(samples(8, self.global_step + 99 * rank))), [torch.zeros(8)] * 6, {}


def frozen_and_unused(rank):
    model = Net()
    model.body[0].requires_grad_(False)
    model.unused = nn.Linear(2, 2)
    return model, batches(rank), {"strategy": "ddp_find_unused_parameters_true"}


def negative_loss(rank):
    return Net(lambda self, batch, _: self.loss(batch) - 1.0), batches(rank, 20), {}


def writes_to_its_batch(rank):
    return Net(lambda self, batch, _: self.loss((batch.pop(0).mul_(2), batch.pop(0)))), batches(rank), {"max_epochs": 1}


CASES = [
    shuffled,
    unshuffled,
    scaler_finding_its_scale,
    nan_for_no_label,
    infinite_buffers,
    somewhat_unequal_sizes,
    mixed_contents,
    no_tensor_at_all,
    placeholder_batches,
    frozen_and_unused,
    negative_loss,
    writes_to_its_batch,
]


def assert_unchanged_and_quiet(folder, case, world=2, callbacks=lambda: [NanWatch()]):
    def job(rank):
        outcomes = []
        for name, watching in [("bare", []), ("watched", callbacks())]:
            model, data, options = case(rank)
            outcomes.append(fit(folder / name, model, data, watching, **{"max_epochs": 2} | options))
        return outcomes

    for each in launch(job, world):
        assert each.code == 0, each.output + (each.error or "")
        bare, watched = each.value
        assert watched.error is None, watched.error.message
        assert same(bare.state, watched.state)
        assert torch.equal(bare.random, watched.random)
        assert "NanWatch warning" not in each.output
    assert not alarms(folder / "watched" / "nanwatch" / "incidents.jsonl")


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_healthy_cases(tmp_path, case):
    assert_unchanged_and_quiet(tmp_path, case)


@pytest.mark.parametrize("world", [1, 3])
def test_other_numbers_of_ranks(tmp_path, world):
    assert_unchanged_and_quiet(tmp_path, shuffled, world)


@pytest.mark.parametrize(
    "callbacks",
    [
        lambda: [RankCurves()],
        lambda: [BatchSplitCheck()],
        lambda: [BatchSplitCheck(), RankCurves(), FiniteGuard()],
        lambda: [RankCurves(track=["val_loss"]), NanWatch("skip")],
    ],
)
def test_parts_alone_and_mixed(tmp_path, callbacks):
    assert_unchanged_and_quiet(tmp_path, shuffled, callbacks=callbacks)
