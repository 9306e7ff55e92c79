"""Replicas that drift apart, and state that differs by design."""

import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd

from lightning_nanwatch import ReplicaCheck
from tests.support.models import Net, alarms, batches, fit, hooks, the_alarm
from tests.support.ranks import run_ranks


def test_layers_unfrozen_after_wrapping(tmp_path):
    def job(rank):
        model = Net()
        model.body.requires_grad_(False)
        unfreeze = hooks(on_train_epoch_start=lambda t, m: m.body.requires_grad_(t.current_epoch > 0))
        fit(tmp_path, model, batches(rank), [ReplicaCheck(), unfreeze], max_epochs=3)

    incident = the_alarm(tmp_path, job)
    assert (incident.kind, incident.module, incident.epoch, incident.count) == ("replica_drift", "body.0", 1, 2)
    assert "unfrozen" in incident.message


def test_a_plateau_scheduler_fed_each_ranks_own_loss(tmp_path):
    class Plateau(Net):
        def training_step(self, batch, batch_idx):
            self.log("own", self.current_epoch * (1.0 if self.global_rank == 2 else -1.0))
            return self.loss(batch)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "own"}}

    incident = the_alarm(tmp_path, lambda rank: fit(tmp_path, Plateau(), batches(rank), max_epochs=3), 3)
    assert (incident.kind, incident.ranks, incident.step, incident.module) == ("replica_drift", [2], 13, "body.0")
    assert "0.1 on ranks 0, 1; 0.01 on rank 2" in incident.message


def test_one_bit_of_one_element_is_seen_at_the_interval(tmp_path):
    def flip(trainer, module, outputs, batch, batch_idx):
        if (trainer.global_rank, batch_idx) == (1, 5):
            module.head.weight.data.view(torch.int32)[1, 1] ^= 1

    def job(rank):
        model = Net(optimizer=lambda p: torch.optim.SGD(p, 0.0))
        fit(tmp_path, model, batches(rank, 12), [ReplicaCheck(every_n_steps=4), hooks(on_train_batch_end=flip)])

    incident = the_alarm(tmp_path, job, 3)
    assert (incident.ranks, incident.step, incident.path) == ([1], 8, "head.weight")


def test_ignored_parameters_and_post_local_sgd_differ_by_design(tmp_path):
    def register(trainer, module):
        state = local_sgd.PostLocalSGDState(None, torch.distributed.new_subgroups(1)[0], 1)
        trainer.model.register_comm_hook(state, local_sgd.post_localSGD_hook)

    def job(rank):
        model = Net()
        torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["head.bias"])
        ignored = fit(tmp_path, model, batches(rank), strategy=DDPStrategy())
        local = fit(tmp_path, Net(), batches(rank), [ReplicaCheck(), hooks(on_fit_start=register)])
        return ignored.state["head.bias"], local.state["head.weight"]

    first, second = run_ranks(job)
    assert not any(torch.equal(a, b) for a, b in zip(first, second, strict=True))
    assert not alarms(tmp_path)
