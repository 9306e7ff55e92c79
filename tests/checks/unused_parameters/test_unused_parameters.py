"""Parameters that get no gradient, and the other errors of DDP's reducer."""

import re

import pytest
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_nanwatch.callbacks.nan_watch import NanWatch
from tests.support.models import Net, alarms, batches, fit, the_alarm
from tests.support.ranks import launch, run_ranks


class Branching(Net):
    def __init__(self, uses_it, cuts_off=lambda *_: False):
        super().__init__()
        self.side, self.uses_it, self.cuts_off = nn.Linear(6, 3), uses_it, cuts_off

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch) + (self.side(batch[0]).mean() if self.uses_it(self.global_rank, batch_idx) else 0)
        return loss.detach().requires_grad_() if self.cuts_off(self.global_rank, batch_idx) else loss


@pytest.mark.parametrize(
    ("world", "model", "ranks", "step", "words"),
    [
        (3, lambda: Branching(lambda *_: False), [0, 1, 2], 0, "never been used"),
        (2, lambda: Branching(lambda *at: at != (1, 3)), [1], 3, "a branch has skipped"),
        (3, lambda: Branching(lambda _, batch: batch != 2), [0, 1, 2], 2, "a branch has skipped"),
        (3, lambda: Branching(lambda *_: True, lambda *at: at == (0, 4)), [0], 4, "cut off"),
    ],
)
def test_the_parameters_the_ranks_the_step_and_the_reason(tmp_path, world, model, ranks, step, words):
    exits = launch(lambda rank: fit(tmp_path, model(), batches(rank)).error, world)
    assert all(each.value or "were not used" in each.error for each in exits)
    incident = the_alarm(tmp_path)
    assert (incident.kind, incident.ranks, incident.step) == ("unused_parameters", ranks, step)
    assert words in incident.details["Why"] and (words == "cut off" or incident.module == "side")


def test_what_plain_lightning_finishes_is_quiet(tmp_path):
    def job(rank):
        options = {"strategy": DDPStrategy(find_unused_parameters=True)}
        return [
            fit(tmp_path, Branching(lambda *at: at != (1, 3)), batches(rank), **options).steps,
            fit(tmp_path, Branching(lambda *_: True, lambda _, batch: batch == 3), batches(rank)).steps,
            fit(
                tmp_path, Branching(lambda *_: False), batches(rank), [NanWatch(silence="replica_drift")], max_steps=1
            ).steps,
        ]

    assert run_ranks(job) == [[6, 6, 1]] * 2 and not alarms(tmp_path)


def twice(self, batch, _):
    hidden = self.body(batch[0])
    return sum(checkpoint(self.head, hidden * each, use_reentrant=True).mean() for each in (1, 2))


@pytest.mark.parametrize(
    ("world", "model", "ddp", "words"),
    [
        (2, lambda: Net(twice), {}, r"head\.\w+ got a gradient twice.*use_reentrant=False"),
        (3, lambda: Branching(lambda _, batch: batch < 3), {"static_graph": True}, "static_graph=True needs"),
    ],
)
def test_other_errors_of_the_reducer(tmp_path, world, model, ddp, words):
    exits = launch(lambda rank: fit(tmp_path, model(), batches(rank), strategy=DDPStrategy(**ddp)), world)
    assert all("RuntimeError" in each.error for each in exits)
    assert re.search(words, " ".join(the_alarm(tmp_path).message.split()))
