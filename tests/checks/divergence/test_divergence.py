"""DivergenceMonitor: its judges on seeded noise, and the callback on real ranks."""

import numpy as np
import pytest
import torch

from lightning_nanwatch.callbacks.divergence_monitor import DivergenceMonitor
from lightning_nanwatch.checks.divergence.explain import Rerun, conclude
from lightning_nanwatch.checks.divergence.outliers import LOSS, NORM, Outlier, RankOutliers
from lightning_nanwatch.checks.divergence.spikes import Spikes
from lightning_nanwatch.records.table import Table
from lightning_nanwatch.replay.replayer import Result
from tests.support.models import INF, NAN, Net, alarms, batches, finite, fit, same, the_alarm
from tests.support.ranks import run_ranks


def noise(seed, world, steps=60, spread=0.25):
    """Steps x (loss, norm) x ranks."""
    return np.random.default_rng(seed).lognormal(0, spread, (steps, 2, world))


def first_finding(trace, **columns):
    world = trace.shape[2]
    spikes, outliers = Spikes(), RankOutliers(world)
    for number, (loss, norm) in enumerate(trace):
        given = {"scale": 0, "last": 0, "batch_size": 8} | {name: each[number] for name, each in columns.items()}
        table = Table.of(loss=loss, grad_norm=norm, **{name: np.broadcast_to(v, world) for name, v in given.items()})
        if found := spikes.judge(table) or outliers.judge(table):
            return number, found
    return None


@pytest.mark.parametrize("world", [2, 3, 8, 1024])
@pytest.mark.parametrize("start", [0, 5, 40])
@pytest.mark.parametrize(("quantity", "factor"), [(LOSS, 10), (NORM, 10), (NORM, 0)])
def test_an_outlier_is_named_within_ten_steps(world, start, quantity, factor):
    for seed in range(5):
        trace, guilty = noise(seed, world), seed % world
        trace[start:, quantity, guilty] *= factor
        number, found = first_finding(trace)
        assert start <= number < start + 10
        assert (found.ranks, found.quantity) == ([guilty], quantity)


@pytest.mark.parametrize("world", [2, 3, 5])
def test_putting_off_quiet_steps_changes_no_finding(world, monkeypatch):
    traces = [noise(seed, world, 400, 0.05 * (1 + seed % 6)) for seed in range(12)]
    for seed, trace in enumerate(traces):
        trace[30 * seed + 20 :, seed % 2, seed % world] *= 2.5
    lazily = list(map(first_finding, traces))
    monkeypatch.setattr(RankOutliers, "_put_off", lambda *_: False)
    assert any(lazily)
    assert lazily == list(map(first_finding, traces))


@pytest.mark.parametrize("guilty", [0, 1])
def test_history_tells_which_of_two_ranks_fell(guilty):
    trace = noise(0, 2)
    trace[20:, LOSS, guilty] /= 20
    found = first_finding(trace)[1]
    assert (found.ranks, found.settled) == ([guilty], True)


@pytest.mark.parametrize("world", [1, 2, 64])
@pytest.mark.parametrize("start", [1, 30])
@pytest.mark.parametrize(("quantity", "growth", "within"), [(LOSS, 100, 1), (LOSS, 1.5, 12), (NORM, 3, 8)])
def test_an_explosion_is_found(world, start, quantity, growth, within):
    for seed in range(5):
        trace = noise(seed, world, start + within)
        trace[start:, quantity] *= float(growth) ** np.arange(1, within + 1)[:, None]
        number, found = first_finding(trace)
        assert number >= start and found.kind == "loss_spike"


@pytest.mark.parametrize("world", [1, 2, 4, 256])
@pytest.mark.parametrize("shape", ["sign_changing", "near_zero", "restarts", "exact_zeros"])
def test_healthy_noise_is_quiet(world, shape):
    for seed in range(2):
        trace, time = noise(seed, world, 600), np.arange(600)[:, None, None]
        if shape == "sign_changing":
            trace[:, LOSS] += np.sin(time[:, 0] / 20) - 1
        elif shape == "near_zero":
            trace = np.minimum(trace ** (1 + time / 75) * np.exp(-time / 70), 3)
        elif shape == "restarts":
            trace *= np.exp(-(time % 200) / 30)
        else:
            trace *= (trace[:, :1] > 1.3) | (time < 20)
        assert first_finding(trace) is None


def test_an_infinite_norm_is_a_spike_only_without_a_scaler():
    trace = noise(0, 2)
    trace[10:20, NORM], trace[30, LOSS, 0] = INF, NAN
    assert first_finding(trace, scale=[1024] * 60) is None
    assert first_finding(trace)[0] == 10


def test_batch_sizes_excuse_what_they_explain():
    summed = noise(0, 2, spread=0.02) * [1, 2.2]
    assert first_finding(summed) and not first_finding(summed, batch_size=[[5, 11]] * 60)
    short = noise(0, 2)
    short[-1] *= 20
    assert first_finding(short) and not first_finding(short, batch_size=[8] * 59 + [1], last=[0] * 59 + [1])


def test_reruns_say_only_what_they_show():
    low, high = Result("passed", loss=0.3, grad_norm=1), Result("passed", loss=1.1, grad_norm=0.2)
    outlier = Outlier([0], NORM, 5, 1.0, 0.2, settled=False)
    swapped = conclude(outlier, Rerun(low), {1: high}, 2)
    assert (swapped.cause, swapped.ranks) == ("device", [1])
    assert conclude(outlier, Rerun(low, "the step's loss was 9"), {1: low}, 2).cause == "unknown"
    assert conclude(outlier, Rerun(low), {1: low, 2: high}, 3).cause == "unknown"
    assert conclude(outlier, Rerun(low), {1: Result("threw", error="their weights differ")}, 2).cause == "unknown"


@pytest.mark.parametrize("option", [{"on_spike": "ignore"}, {"diagnose": 1}, {"max_skip_share": 2}])
def test_bad_options(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        DivergenceMonitor(**option)


def weighted(rank, weights):
    """A model, and batches that each carry a factor for their loss."""
    data = [[*batch, torch.tensor(float(w))] for batch, w in zip(batches(rank, len(weights), 32), weights, strict=True)]
    return Net(lambda self, batch, _: self.loss(batch) * batch[2], dropout=0.1), data


@pytest.mark.parametrize(("world", "guilty", "cause"), [(2, 0, "device"), (3, 2, "device"), (2, 1, "data")])
def test_an_outlier_is_explained_and_the_run_unchanged(tmp_path, world, guilty, cause):
    def job(rank):
        outcomes = []
        for name, callbacks in [("bare", []), ("watched", [DivergenceMonitor(diagnose="always")])]:
            model, data = weighted(rank, [1] * 25 + [10 if (rank, cause) == (guilty, "data") else 1] * 15)
            if (rank, cause) == (guilty, "device"):
                model.body.register_forward_hook(lambda _, __, out, model=model: out * (model.global_step < 25))
            outcomes.append(fit(tmp_path / name, model, data, callbacks))
        return outcomes

    for bare, watched in run_ranks(job, world):
        assert same(bare.state, watched.state) and torch.equal(bare.random, watched.random)
    alarm = the_alarm(tmp_path)
    assert (alarm.kind, alarm.ranks, alarm.cause, alarm.action) == ("rank_outlier", [guilty], cause, "warn")
    assert 25 <= alarm.step < 35 and alarm.count > 1


def test_a_learning_rate_far_too_high_is_reported_before_the_nan(tmp_path):
    def job(rank):
        model = Net(lambda self, batch, _: self(batch[0]).square().mean(), lambda p: torch.optim.SGD(p, 5.0))
        return fit(tmp_path, model, batches(rank, 40), [DivergenceMonitor()])

    assert not finite(run_ranks(job)[0].state)
    alarm = the_alarm(tmp_path)
    assert (alarm.kind, alarm.ranks, alarm.action) == ("loss_spike", [0, 1], "warn") and alarm.step < 4


def test_skipping_and_raising_leave_no_trace_of_the_spike(tmp_path):
    def job(rank):
        outcomes = {}
        for name, action, weights in [
            ("clean", "warn", [1] * 8),
            ("skip", "skip", [1] * 8 + [1000]),
            ("raise", "raise", [1] * 8 + [1000, 1]),
            ("endless", "skip", [1] * 8 + [1000 * 3**step for step in range(5)]),
        ]:
            monitor = DivergenceMonitor(action, max_consecutive_skips=2)
            outcomes[name] = fit(tmp_path / name, *weighted(rank, weights), [monitor])
        return outcomes

    for outcomes in run_ranks(job):
        assert all(same(outcomes["clean"].state, each.state) for each in outcomes.values())
        assert [name for name, each in outcomes.items() if each.error] == ["raise", "endless"]
    assert not alarms(tmp_path / "clean")
    assert [each.action for each in alarms(tmp_path / "endless")] == ["skip", "skip", "raise"]
