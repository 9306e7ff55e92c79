"""Schedules that were sized for another number of devices."""

import math
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler as lr
from torch.utils.data import DataLoader

from lightning_nanwatch.checks.schedule.judge import schedule_mismatch
from lightning_nanwatch.checks.schedule.lengths import lengths_of
from tests.support.models import Net, alarms, dataset, fit, the_alarm
from tests.support.ranks import run_ranks


def cosine(step, *, warm_up, total):
    if step < warm_up:
        return step / max(1, warm_up)
    return max(0.0, 0.5 * (1 + math.cos(math.pi * (step - warm_up) / max(1, total - warm_up))))


SCHEDULES = {
    "one cycle": lambda o, n: lr.OneCycleLR(o, 0.1, total_steps=n),
    "cosine": lambda o, n: lr.CosineAnnealingLR(o, n),
    "polynomial": lambda o, n: lr.PolynomialLR(o, n),
    "sequence": lambda o, n: lr.SequentialLR(
        o, [lr.LinearLR(o, 0.1, 1, n // 5), lr.CosineAnnealingLR(o, n - n // 5)], [n // 5]
    ),
    "chain": lambda o, n: lr.ChainedScheduler([lr.LinearLR(o, 0.1, 1, 3), lr.LinearLR(o, 1, 0, n)]),
    "cosine function": lambda o, n: lr.LambdaLR(o, partial(cosine, warm_up=n // 10, total=n)),
    "closure": lambda o, total_steps: lr.LambdaLR(o, lambda step: 1 - step / total_steps),
    "positional": lambda o, n: lr.LambdaLR(o, partial(lambda max_iters, step: 1 - step / max_iters, n)),
}


def judged(make, steps, ranks):
    scheduler = make(torch.optim.SGD([torch.zeros(1)], 0.1))
    return schedule_mismatch("it", lengths_of(scheduler), steps, ranks)


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize(("steps", "ranks"), [(60, 2), (900, 3), (128_000, 64)])
def test_lengths(name, steps, ranks):
    for planned, fires in [(steps, False), (steps * ranks, True), (steps // ranks, True), (steps * 13 // 10, False)]:
        assert (judged(lambda o, n=planned: SCHEDULES[name](o, n), steps, ranks) is not None) == fires


@pytest.mark.parametrize(
    "make",
    [
        lambda o: lr.LinearLR(o, 0.1, 1, 500),
        lambda o: lr.CosineAnnealingWarmRestarts(o, 500),
        lambda o: lr.LambdaLR(o, lambda step: min(1, step / 500)),
        lambda o: lr.LambdaLR(o, lambda step: 1 - step % 500 / 500),
        lambda o: lr.LambdaLR(o, lambda step: 0.1 if step >= 500 else 1),
        lambda o: lr.LambdaLR(o, lambda step: (step + 1) ** -0.5),
        lambda o: lr.LambdaLR(o, lambda step, total_steps=1000: max(0.5, 1 - step / total_steps)),
        lambda o: lr.LambdaLR(o, lambda step, decay_steps=500, width=2000: max(0.1, 1 - step / decay_steps)),
        lambda o: lr.LinearLR(o, 1, 0.1, 500),
    ],
)
def test_a_warm_up_a_cycle_a_drop_or_a_decay_to_a_floor_may_take_half_the_run(make):
    assert judged(make, 1000, 2) is None


def test_the_function_is_never_called():
    calls = []

    def counting(step, total_steps):
        calls.append(step)
        return 1 - step / total_steps

    assert judged(lambda o: lr.LambdaLR(o, partial(counting, total_steps=2000)), 1000, 2) is not None
    assert calls == [0]  # The scheduler itself has made that call.


class Scheduled(Net):
    def __init__(self, steps, interval="step"):
        super().__init__()
        self.steps, self.interval = steps, interval

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = SCHEDULES["cosine function"](optimizer, self.steps or self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": self.interval}]


def test_on_three_ranks(tmp_path):
    def job(rank):
        for name, model in [("wrong", Scheduled(60)), ("right", Scheduled(None)), ("right", Scheduled(60, "epoch"))]:
            fit(tmp_path / name, model, DataLoader(dataset(240), 8), max_epochs=2)

    run_ranks(job, 3)
    assert "planned for 60 steps, and the run will take 20" in the_alarm(tmp_path / "wrong").message
    assert not alarms(tmp_path / "right")
