"""Hangs and early ends where collectives return before they finish, as under NCCL, and where they block."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_nanwatch import NanWatch
from tests.support.accelerators import on
from tests.support.models import Net, Stream, batches, fit, hooks, the_alarm
from tests.support.ranks import launch, run_ranks


def stall():
    from tests.support.standin import collectives

    collectives.stall()


def branching(folder, queued, world, makes_it):
    def job(rank):
        def loss(self, batch, batch_idx):
            self.group = getattr(self, "group", None) or dist.new_group()  # gloo aborts on a mismatch in one group.
            if batch_idx == 3 and queued:
                stall()
            if batch_idx == 3 and rank in makes_it:
                dist.all_reduce(torch.ones(1, device=self.device), group=None if queued else self.group)
            return self.loss(batch)

        model = Net(loss, norm=torch.nn.LayerNorm)
        fit(folder, model, batches(rank), [NanWatch(hang_timeout=2)], **on("standin") if queued else {})

    assert all(each.code for each in launch(job, world, timeout=40))
    return the_alarm(folder)


@pytest.mark.parametrize("queued", [True, False])
@pytest.mark.parametrize("makes_it", [[1], [0, 2]])
@pytest.mark.slow
def test_the_rank_that_makes_an_extra_collective_or_leaves_one_out_is_named(tmp_path, queued, makes_it):
    assert branching(tmp_path, queued, 3, makes_it).ranks == [1]


@pytest.mark.slow
def test_of_two_groups_of_one_size_the_one_with_the_extra_call_is_named(tmp_path):
    incident = branching(tmp_path, True, 4, [1, 3])
    assert (incident.ranks, "ranks 1, 3: all_reduce of float32[1]" in incident.message) == ([1, 3], True)
    assert "ranks 0, 2: step 3" in incident.message and "ranks 1, 3: step 3" in incident.message


@pytest.mark.parametrize(("world", "stuck"), [(2, [0]), (3, [1, 2])])
@pytest.mark.slow
def test_a_rank_that_is_stuck_in_its_own_code_is_named_while_the_others_run_ahead(tmp_path, world, stuck):
    def job(rank):
        def loss(self, batch, batch_idx):
            if batch_idx == 3:
                time.sleep(60) if rank in stuck else stall()
            return self.loss(batch)

        fit(tmp_path, Net(loss), batches(rank), [NanWatch(hang_timeout=2)], **on("standin"))

    launch(job, world, timeout=40)
    assert the_alarm(tmp_path).ranks == stuck


def test_a_rank_that_waits_for_a_dry_stream_is_freed_and_raises(tmp_path):
    def job(rank):
        def end(trainer, module, outputs, batch, batch_idx):
            if (rank, batch_idx) == (0, 3):
                stall()

        data = DataLoader(Stream(batches(rank, 8 - 4 * rank)), batch_size=None)
        return fit(tmp_path, Net(), data, [NanWatch(), hooks(on_train_batch_end=end)], **on("standin")).error.kind

    assert run_ranks(job, timeout=40) == ["uneven_batches"] * 2
    assert the_alarm(tmp_path).ranks == [1]
