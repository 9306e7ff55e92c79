"""Buffers and optimizer state that differ between ranks, and the reasons why weights do."""

import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer

from lightning_nanwatch import NanWatch
from tests.support.models import INF, OWN, Net, alarms, batches, fit, hooks, loader, make_trainer, the_alarm
from tests.support.ranks import run_ranks
from tests.support.records import line_of
from tests.support.setups import Sharded


class Centred(Net):
    def __init__(self, reduces):
        super().__init__()
        self.reduces = reduces
        self.head.register_buffer("centre", torch.zeros(6))

    def training_step(self, batch, batch_idx):
        self.head.centre.lerp_(batch[0].mean(0), 0.1)
        return self.loss(batch)

    def on_train_batch_end(self, *_):
        if self.reduces:
            self.head.centre.copy_(self.trainer.strategy.reduce(self.head.centre))


def test_a_buffer_that_only_rank_0_feeds(tmp_path):
    run_ranks(lambda rank: [fit(tmp_path / str(each), Centred(each), batches(rank)) for each in (False, True)], 3)
    incident = the_alarm(tmp_path / "False")
    assert (incident.kind, incident.path, alarms(tmp_path / "True")) == ("replica_drift", "head.centre", [])
    assert "only rank 0's data" in " ".join(incident.message.split())


def test_buffers_that_differ_from_the_start(tmp_path):
    def scaled(kind, value):
        model = kind(lambda self, batch, _: self.loss(batch) * self.gain.sum())
        model.register_buffer("gain", torch.full((2,), value), persistent=False)
        return model

    def job(rank):
        fit(tmp_path / "broadcast", scaled(Net, 1.0 + rank), batches(rank))
        fit(tmp_path / "apart", scaled(Net, 1 + rank / 9), batches(rank), strategy=DDPStrategy(broadcast_buffers=False))
        model, watch = scaled(Sharded, INF if rank else 1.0), NanWatch(diagnose=False)
        fit(tmp_path / "sharded", model, batches(rank), [watch], strategy=ModelParallelStrategy(2, 1))

    run_ranks(job)
    assert (the_alarm(tmp_path / "apart").path, alarms(tmp_path / "broadcast")) == ("gain", [])
    drift, failure = alarms(tmp_path / "sharded")
    assert (drift.kind, drift.ranks, failure.kind) == ("replica_drift", [1], "nonfinite")
    assert "gain has not been finite on rank 1" in failure.message


def test_optimizer_state_that_one_rank_resets_and_state_that_is_sharded(tmp_path):
    def reset(trainer, module):
        if (trainer.global_rank, trainer.current_epoch) == (1, 1):
            trainer.optimizers[0].state.clear()

    def job(rank):
        fit(tmp_path / "reset", Net(), batches(rank), [NanWatch(), hooks(on_train_epoch_start=reset)], max_epochs=2)
        model = Net(optimizer=lambda p: ZeroRedundancyOptimizer(list(p), torch.optim.Adam, lr=0.01))
        make_trainer(tmp_path / "zero", max_epochs=2, **OWN).fit(model, loader(batches(rank)))

    run_ranks(job, 3)
    assert (the_alarm(tmp_path / "reset").cause, the_alarm(tmp_path / "reset").ranks) == ("optimizer", [1])
    assert not alarms(tmp_path / "zero")


class Unseen(Net):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.loss(batch).backward()  # the backward pass
        self.optimizers().step()


def test_a_backward_pass_that_ddp_never_saw(tmp_path):
    incident = the_alarm(tmp_path, lambda rank: fit(tmp_path, Unseen(), batches(rank)))
    assert (incident.kind, incident.source) == ("replica_drift", line_of("the backward pass", __file__))
    assert "manual_backward" in incident.details["Next"] and incident.step < 4


def test_weights_that_differ_are_named_although_the_state_differs_too(tmp_path):
    def resume(trainer, module):
        for parameter in module.parameters() if trainer.global_rank == 0 else ():
            parameter.data.mul_(2)
            state = {name: torch.ones_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            trainer.optimizers[0].state[parameter] = state | {"step": torch.tensor(9.0)}

    callbacks = [NanWatch(), hooks(on_train_start=resume)]
    incident = the_alarm(tmp_path, lambda rank: fit(tmp_path, Net(), batches(rank), callbacks), 3)
    assert (incident.summary, incident.ranks) == ("Ranks no longer hold the same weights", [0])
    assert "parameters differ" in incident.details["Found"] and "the state 'exp_avg'" in incident.details["Found"]
