"""A script that catches a trial's exception and goes on to the next trial."""

import gc
import sys
import weakref
from contextlib import suppress
from unittest import mock

import pytest
import torch

from lightning_nanwatch import NanWatchError
from tests.support.models import NAN, alarms, finite, state_of
from tests.support.scripts import loader_of, loss_of, mlp, run_script, samples, train, wrapped


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError


FAILURES = {
    "after the forward pass": run_out_of_memory,
    "in the backward pass": lambda loss: loss.register_hook(run_out_of_memory),
    "in the update": lambda _: mock.patch.object(torch.Tensor, "lerp_", run_out_of_memory).start(),
    "an exit": lambda _: sys.exit(4),
    "a stop": lambda loss: loss.mul_(NAN),
}


def trial(fail, references):
    model = mlp()
    loader = loader_of()
    optimizer = torch.optim.AdamW(model.parameters())
    for index, batch in enumerate(loader):
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        if index == 3:
            held = {"model": model, "weight": model[0].weight, "loader": loader, "batch": batch[0]}
            references |= {name: weakref.ref(each) for name, each in held.items()}
            fail(loss)
        loss.backward()
        optimizer.step()


@pytest.mark.parametrize("failure", FAILURES)
def test_its_objects_are_freed_and_the_next_trials_are_guarded(tmp_path, failure):
    def script(_):
        references = {}
        with suppress(torch.OutOfMemoryError, SystemExit, NanWatchError):
            trial(FAILURES[failure], references)
        mock.patch.stopall()
        gc.collect()
        alive = [name for name, each in references.items() if each() is not None]
        with pytest.raises(NanWatchError) as stop:
            train(model := mlp(), loader_of(samples(x={3: NAN})))
        train(wrapped(mlp()))
        return len(references), alive, [each["index"] for each in stop.value.incident.samples], finite(state_of(model))

    assert run_script(script, tmp_path, 1) == [(4, [], [3], True)]
    assert [each.kind for each in alarms(tmp_path)] == ["nonfinite"] * (1 + (failure == "a stop"))
