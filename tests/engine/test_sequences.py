"""Seeded random sequences of events, through the engine and the gate in one process."""

import random
from contextlib import suppress
from unittest import mock

import pytest
import torch

from lightning_nanwatch import NanWatchError
from lightning_nanwatch.checks.nonfinite.guard import NonfiniteGuard
from lightning_nanwatch.records.finding import Harm
from lightning_nanwatch.records.internal_errors import STRICT
from tests.engine.fake_loop import AUTOMATIC, MANUAL, OwnSGD, running
from tests.support.models import NAN, finite

ACTIONS = ("raise", "skip", "skip", "rollback", "rollback")


def play(loop, draw):
    """Make one thing happen."""
    event = draw.choice(["batch"] * 8 + ["probe", "bad probe", "spike", "weights", "epoch", "broken guard"])
    fault = draw.choice([None] * 5 + ["input", "gradient", "loss"])
    then = draw.choice([lambda: None] * 5 + [loop.spoil_gradient, loop.clean_gradients, loop.optimizer.zero_grad])
    if event == "batch":
        loop.batch(fault, then, steps=draw.random() < 0.7)
    elif event in ("probe", "bad probe"):
        loop.train_probe(NAN if event == "bad probe" else 1.0)
    elif event == "spike":
        loop.harms.append(draw.choice(list(Harm)))
    elif event == "weights":
        loop.break_weights()
        loop.was_tampered_with = True
    elif event == "epoch":
        loop.session.end_epoch()
        loop.session.begin_epoch(0)
    else:
        with mock.patch.object(NonfiniteGuard, "judge_update", side_effect=ArithmeticError):
            loop.batch(fault, then)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.slow
def test_no_sequence_applies_a_nonfinite_update(tmp_path, monkeypatch, seed):
    monkeypatch.delenv(STRICT)
    draw = random.Random(seed)
    updates = refusals = 0
    for run in range(20):
        options = {
            "on_nonfinite": draw.choice(ACTIONS),
            "on_spike": draw.choice([*ACTIONS, "warn"]),
            "max_consecutive_skips": draw.choice([0, 2, 100]),
            "snapshot_every_n_steps": draw.choice([1, 3]),
            "silence": draw.choice([[], [], ["nonfinite"], ["loss_spike"]]),
        }
        style = draw.choice([AUTOMATIC, MANUAL])
        optimizer = draw.choice([torch.optim.SGD, OwnSGD])
        with suppress(NanWatchError), running(tmp_path / str(run), style, optimizer, **options) as loop:
            loop.was_tampered_with = False
            for _ in range(30):
                play(loop, draw)
        assert all(loop.applied), (run, options)
        assert loop.was_tampered_with or finite(dict(loop.model.named_parameters())), (run, options)
        updates += len(loop.applied)
        refusals += sum(action != "warn" for _, action in loop.incidents())
    assert updates > 20 and refusals > 10
