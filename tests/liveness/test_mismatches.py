"""Ranks that make different collectives: the first turn that differs, and calls that cross without a hang."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torchmetrics import SumMetric

from lightning_nanwatch import NanWatch
from lightning_nanwatch.callbacks.sync_batchnorm import SyncBatchNorm
from lightning_nanwatch.liveness.alignment import Entry, first_difference, turns_of
from lightning_nanwatch.liveness.calls import GRADIENTS, Call
from tests.support.models import Net, Validated, alarms, batches, fit, hooks, the_alarm
from tests.support.ranks import launch, run_ranks
from tests.support.records import line_of

on_two_and_three = pytest.mark.parametrize("world", [2, 3])


def parted(folder, world, make_model, callbacks=list, options=dict, nodes=1):
    def job(rank):
        watches = [NanWatch(hang_timeout=2), *callbacks()]
        fit(folder, make_model(), batches(rank), watches, batches(rank, 2), max_epochs=2, num_nodes=nodes, **options())

    assert any(each.code for each in launch(job, world, timeout=40, nodes=nodes))
    incident = the_alarm(folder)
    assert incident.kind in ("hang", "collective_mismatch") and incident.severity == "error"
    return incident


class Counting(Validated):
    def __init__(self):
        super().__init__()
        self.seen = SumMetric()

    def on_validation_epoch_end(self):
        self.seen.update(1.0)
        if self.global_rank == 1:
            self.seen.compute()  # the metric


def test_a_metric_that_one_rank_computes(tmp_path):
    incident = parted(tmp_path, 3, Counting)
    assert (incident.ranks, incident.source) == ([1], line_of("the metric", __file__))
    assert "SumMetric seen, state 'sum_value'" in incident.details["Calls"] and "sync_on_compute" in incident.message


class LogsMore(Validated):
    def validation_step(self, batch, batch_idx):
        if self.global_rank == 0:
            self.log("rare_class", 1.0, sync_dist=True)  # the log


@on_two_and_three
def test_a_key_that_one_rank_logs(tmp_path, world):
    incident = parted(tmp_path, world, LogsMore)
    assert (incident.ranks, incident.source) == ([0], line_of("the log", __file__))
    assert "'rare_class'" in incident.details["Calls"] and "rank_zero_only=True" in incident.details["Next"]


def test_a_checkpoint_that_a_callback_saves_on_rank_0(tmp_path):
    def save(trainer, _):
        if trainer.is_global_zero:
            trainer.save_checkpoint(tmp_path / "mine.ckpt")

    incident = parted(tmp_path, 2, Validated, lambda: [hooks(on_train_epoch_end=save)])
    assert incident.ranks == [0] and "trainer.save_checkpoint" in incident.details["Calls"]


@pytest.mark.slow
def test_the_feature_that_asked_for_a_call_is_named(tmp_path):
    def callbacks():
        return [ModelCheckpoint(tmp_path, every_n_train_steps=2 if os.environ["RANK"] == "1" else 1000)]

    incident = parted(tmp_path, 2, Validated, callbacks, lambda: {"enable_checkpointing": True})
    assert incident.ranks == [1] and "ModelCheckpoint" in incident.details["Calls"]


class Optional(Validated):
    """Rank 1 leaves out a layer at batch 3."""

    def __init__(self, layer):
        super().__init__(norm=nn.Identity)
        self.extra = layer

    def training_step(self, batch, batch_idx):
        hidden = self.body(batch[0])
        if (self.global_rank, batch_idx) != (1, 3):
            hidden = self.extra(hidden)  # the branch
        return F.cross_entropy(self.head(hidden), batch[1])


@pytest.mark.parametrize(("world", "nodes"), [(2, 1), (3, 1), (2, 2)])
@pytest.mark.slow
def test_a_synced_layer_in_a_branch(tmp_path, world, nodes):
    options = {"strategy": "ddp_find_unused_parameters_true"}
    incident = parted(
        tmp_path, world, lambda: Optional(nn.BatchNorm1d(16)), lambda: [SyncBatchNorm()], lambda: options, nodes
    )
    assert (incident.ranks, incident.source) == ([0] if world == 2 else [1], line_of("the branch", __file__))
    assert "the synced BatchNorm extra" in incident.details["Calls"]


class Sharded(Optional):
    def configure_model(self):
        for part in (self.body, self.extra, self.head):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


@on_two_and_three
@pytest.mark.slow
def test_a_sharded_layer_in_a_branch(tmp_path, world):
    incident = parted(
        tmp_path,
        world,
        lambda: Sharded(nn.Linear(16, 16)),
        options=lambda: {"strategy": ModelParallelStrategy(world, 1)},
    )
    assert "all_gather for FSDP's parameters of extra" in incident.details["Calls"]
    assert line_of("the branch", __file__) in incident.message and (world == 2 or incident.ranks == [1])


def mean(value):
    dist.all_reduce(value)


def two_lines(rank):
    first, second = torch.ones(1), torch.zeros(1)

    if rank == 1:
        dist.all_reduce(second)
        dist.all_reduce(first)
    else:
        dist.all_reduce(first)
        dist.all_reduce(second)


def one_helper(rank):
    calls = [
        lambda: mean(torch.ones(1)),
        lambda: mean(torch.ones(1) * 2),
    ]
    for call in calls[:: -1 if rank == 1 else 1]:
        call()


def one_loop(rank):
    for field, rows in [("hits", [1]), ("misses", [2])][:: -1 if rank == 1 else 1]:
        dist.all_gather_object([None] * dist.get_world_size(), [*rows, len(field)])


def meant_to_meet(rank, subgroup):
    value = torch.ones(2)
    if rank == 0:
        dist.barrier()
        dist.broadcast(value, 0)
        dist.all_reduce(value)
        mean(value)
        dist.gather_object(rank, [None] * dist.get_world_size())
    else:
        dist.barrier()
        dist.broadcast(torch.ones(2), 0)
        dist.all_reduce(torch.zeros_like(value))
        mean(value * 2)
        dist.gather_object(rank)
        dist.all_reduce(value[:1], group=subgroup)


@on_two_and_three
def test_crossed_calls_are_a_warning_and_calls_that_are_meant_to_meet_are_quiet(tmp_path, world):
    def job(rank):
        for each in (two_lines, one_helper, one_loop):
            callback = hooks(on_train_epoch_end=lambda *_, each=each: each(rank))
            assert fit(tmp_path / each.__name__, Net(), batches(rank), [NanWatch(), callback]).steps == 6
        subgroup = dist.new_group(list(range(1, world)))
        callback = hooks(on_train_batch_end=lambda *_: meant_to_meet(rank, subgroup))
        fit(tmp_path / "quiet", Net(), batches(rank), [NanWatch(), callback], max_epochs=2)

    run_ranks(job, world)
    assert not alarms(tmp_path / "quiet")
    for name, words in [
        ("two_lines", "(first)"),
        ("one_helper", "ones(1) * 2"),
        ("one_loop", "different values of `field`"),
    ]:
        incident = the_alarm(tmp_path / name)
        assert (incident.kind, incident.severity) == ("collective_mismatch", "warning")
        assert (
            incident.ranks == ([1] if world == 3 else [0, 1])
            and words in incident.details["Found"] + incident.details["Calls"]
        )


def send_to_rank_0(rank):
    if rank:
        dist.send(torch.ones(1), 0)
    else:
        dist.recv(torch.ones(1), 1)
        dist.recv(torch.ones(1))


def test_transfers_between_two_ranks_do_not_shift_the_turns(tmp_path):
    def after_a_batch(*_):
        dist.monitored_barrier()
        dist.all_reduce(torch.ones(1))
        send_to_rank_0(dist.get_rank())
        dist.all_gather([torch.ones(2) for _ in range(3)], torch.ones(2))
        dist.all_reduce(torch.ones(3))

    def job(rank):
        dist.init_process_group("gloo")
        dist.monitored_barrier()
        fit(tmp_path / "quiet", Net(), batches(rank), [NanWatch(), hooks(on_train_batch_end=after_a_batch)])
        crossing = hooks(on_train_batch_end=after_a_batch, on_train_epoch_end=lambda *_: two_lines(rank))
        fit(tmp_path / "crossed", Net(), batches(rank), [NanWatch(), crossing])

    run_ranks(job, 3)
    assert not alarms(tmp_path / "quiet")
    incident = the_alarm(tmp_path / "crossed")
    assert incident.ranks == [1] and "(first)" in incident.details["Calls"]


def test_transfers_of_another_thread_draw_no_warning(tmp_path):
    def after_a_batch(trainer, *_):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(send_to_rank_0, trainer.global_rank).result()
        dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(3))

    run_ranks(
        lambda rank: fit(tmp_path, Net(), batches(rank), [NanWatch(), hooks(on_train_batch_end=after_a_batch)]), 3
    )
    assert not alarms(tmp_path)


def test_two_batches_may_make_their_calls_in_either_order(tmp_path):
    def count(trainer, module, outputs, batch, index, *_):
        source = ["web", "books"][(index + trainer.global_rank) % 2]
        dist.all_reduce(torch.tensor(float(len(source))))
        if source == "web":
            dist.all_reduce(torch.ones(1))
        else:
            dist.all_reduce(torch.zeros(1))

    def job(rank):
        callbacks = [NanWatch(), hooks(on_train_batch_end=count, on_validation_batch_end=count)]
        fit(tmp_path, Validated(), batches(rank), callbacks, batches(rank, 4), accumulate_grad_batches=2)

    run_ranks(job)
    assert not alarms(tmp_path)


def test_an_extra_call_that_meets_one_like_it_is_named():
    extra, usual = (Call("all_reduce", "float32[1]", lines=(("train.py", line),)) for line in (1, 2))
    last = Call("barrier", lines=(("train.py", 3),))

    def turns(*calls):
        return turns_of([Entry(("0", ()), turn, 0, call) for turn, call in enumerate(calls)])

    difference = first_difference({0: turns(usual, usual, last), 1: turns(extra, usual, usual, last)})
    assert (difference.ranks, difference.source) == ([1], "train.py:1")
    assert first_difference({0: turns(usual, usual, last), 1: turns(extra, usual, last)}) is None


@pytest.mark.parametrize("seed", range(20))
def test_an_extra_call_is_found_however_far_each_rank_has_come(seed):
    draw, everyone = random.Random(seed), ("0", ())
    usual = [
        draw.choice([Call("broadcast", "int32[1]", GRADIENTS), Call("all_reduce", "int32[9]", GRADIENTS)])
        for _ in range(40)
    ]
    world, turn, extra = draw.randint(2, 9), draw.randint(10, 30), Call("all_gather", lines=(("model.py", 7),))
    guilty = draw.randrange(world)

    def history(rank, with_extra):
        calls = [*usual[:turn], *[extra] * (with_extra and rank == guilty), *usual[turn:]]
        entries = [Entry(everyone, at, at, call) for at, call in enumerate(calls)]
        return turns_of(entries[draw.randint(0, 9) : draw.randint(turn + 1, 40)])

    assert first_difference({rank: history(rank, False) for rank in range(world)}) is None
    difference = first_difference({rank: history(rank, True) for rank in range(world)})
    assert (difference.ranks, difference.step, difference.source) == ([guilty], turn, "model.py:7")
