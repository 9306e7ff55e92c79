"""A finite spike on some ranks only."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.false_alarms import count_alarms, tables_of
from lightning_nanwatch.callbacks.nan_watch import NanWatch
from lightning_nanwatch.checks.divergence.rank_spikes import RankSpikes
from tests.support.models import alarms, fit, same, the_alarm
from tests.support.ranks import run_ranks
from tests.support.records import OnRecords, in_order, named, records


def spikes_in(trace):
    judge = RankSpikes()
    return [(step, spike.ranks) for step, table in enumerate(tables_of(trace)) if (spike := judge.judge(table))]


@pytest.mark.parametrize("world", [2, 3, 256])
@pytest.mark.parametrize("steps", [[0], [2], [30], [25, 30, 35, 40, 45]])
def test_wild_values_are_found_however_often_they_come(world, steps):
    for seed in range(3):
        trace = np.random.default_rng(seed).lognormal(0, 0.3, (60, world, 2))
        trace[steps, seed % world] *= 1e5
        assert spikes_in(trace) == [(step, [seed % world]) for step in steps]


@pytest.mark.parametrize("world", [2, 8])
@pytest.mark.parametrize("tail", ["log-normal", "Pareto"])
def test_heavy_tails_draw_no_warning(world, tail):
    for seed in range(4):
        draw, shape = np.random.default_rng(seed), (600, world, 1, 8)
        each = draw.lognormal(0, 1.5, shape) if tail == "log-normal" else draw.pareto(2.5, shape)
        assert count_alarms(tables_of(each.mean(3).repeat(2, 2))) == 0


def test_a_jump_that_lasts_is_accepted():
    trace = np.random.default_rng(0).lognormal(0, 0.3, (90, 2, 2))
    trace[30:, 1] *= 1e4
    assert [step for step, _ in spikes_in(trace)] == list(range(30, 35))


class Regression(OnRecords):
    def __init__(self):
        super().__init__(optimizer=lambda p: torch.optim.SGD(p, 0.01), norm=nn.Identity)

    def loss(self, batch):
        return F.mse_loss(self(batch["x"])[:, 0], batch["y"].float())


@pytest.mark.parametrize(("world", "accumulate"), [(1, 1), (2, 2), (3, 1)])
@pytest.mark.slow
def test_an_unscaled_input_is_named_and_skipped_in_every_epoch(tmp_path, world, accumulate):
    def job(rank):
        rows, options = records(240), {"max_epochs": 2 if world == 1 else 4, "accumulate_grad_batches": accumulate}
        rows[131]["x"] = rows[131]["x"] * 2550
        return fit(tmp_path, Regression(), in_order(rows, rank, world, 4), [NanWatch(on_spike="skip")], **options)

    assert all(each.state["head.weight"].abs().max() < 2 for each in run_ranks(job, world))
    found = alarms(tmp_path)
    assert len(found) == (2 if world == 1 else 4) and "Again" in found[-1].details
    for each in found:
        assert (each.kind, each.action, each.ranks) == ("loss_spike", "skip", [131 % world])
        assert (named(each), each.batch_idx) == ([(131, "scan_131.npy")], 131 // world // 4)


@pytest.mark.parametrize(("world", "target"), [(1, 60), (2, 60), (2, -9999)])
def test_a_warning_has_the_step_of_the_spike_and_leaves_the_run_alone(tmp_path, world, target):
    def job(rank):
        data, clip = in_order(records(480, y={245: torch.tensor(target)}), rank, world), {"gradient_clip_val": 1}
        return [fit(tmp_path, Regression(), data, callbacks, **clip).state for callbacks in ([], None)]

    assert all(same(*states) for states in run_ranks(job, world))
    incident = the_alarm(tmp_path)
    assert (incident.step, incident.action, named(incident)) == (245 // world // 8, "warn", [(245, "scan_245.npy")])
    assert f"holds {target}" in incident.details["Value"]
