"""An error that comes out of a wait for the other ranks is no fault of this rank's code."""

import pkgutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_nanwatch import guard
from tests.support.models import alarms
from tests.support.ranks import run_ranks
from tests.support.scripts import loss_of, mlp, wrapped


@pytest.mark.parametrize(("place", "kinds"), [("broadcast", []), ("model", ["exception"])])
def test_a_failed_broadcast_of_the_buffers_is_not_blamed_on_the_step(tmp_path, place, kinds):
    def job(_):
        dist.init_process_group("gloo")
        model = wrapped(nn.Sequential(nn.BatchNorm1d(6), mlp()))
        batch = [torch.randn(4, 6), torch.zeros(4, dtype=torch.long), torch.ones(4)]
        owner, name = (dist, "_broadcast_coalesced") if place == "broadcast" else (torch, "batch_norm")
        with (  # Like those two, this op raises a RuntimeError from no Python frame.
            mock.patch.object(owner, name, pkgutil.resolve_name("torch:ops.aten.add.Tensor._op")),
            pytest.raises(RuntimeError),
            guard(model, torch.optim.SGD(model.parameters(), 0.1), dirpath=tmp_path) as watch,
        ):
            watch.step(loss_of, batch)

    run_ranks(job)
    assert [each.kind for each in alarms(tmp_path) if each.kind == "exception"] == kinds
