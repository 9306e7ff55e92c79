"""Programs that draw a warning and go on. Their code has effects outside the model, which a rerun would repeat."""

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, default_collate

from tests.end_to_end.corpus.harness import program
from tests.support.models import NAN, Net, Ready, batches, samples


def journal(job, text):
    with open(job.folder / f"journal{job.rank}.txt", "a") as file:
        file.write(f"{text}\n")


def with_a_wild_target(job, **loading):
    def collate(records):
        return default_collate(records)

    def loss(self, batch, batch_idx):
        journal(job, batch_idx)
        return F.mse_loss(self(batch[0])[:, 0], batch[1])

    x, y = samples(320)
    targets = y.float()
    targets[205] = -9999
    data = DataLoader(Ready(list(zip(x, targets, strict=True))), 8, collate_fn=collate, **loading)
    return job.fit(Net(loss, norm=nn.Identity), data, gradient_clip_val=1)


@program(warns=["loss_spike"])
def a_spike_on_one_rank(job):
    return with_a_wild_target(job)


@program(ranks=1, warns=["loss_spike"])
def a_spike_on_one_device_with_workers(job):
    return with_a_wild_target(job, num_workers=1)


@program(warns=["loss_spike"])
def a_spike_on_all_ranks(job):
    return job.fit(Net(lambda self, batch, at: self.loss(batch) * (1e4 if at == 9 else 1)), batches(job.rank, 12))


@program
def tasks_of_different_scale_at_other_steps_on_each_rank(job):
    def loss(self, batch, batch_idx):
        journal(job, batch_idx)
        return self.loss(batch) * (50 if (batch_idx + 4 * job.rank) % 8 == 7 else 1)

    return job.fit(Net(loss), batches(job.rank, 70))


@program(warns=["rank_outlier"])
def a_rank_whose_loss_has_another_weight(job):
    def loss(self, batch, batch_idx):
        journal(job, batch_idx)
        return self.loss(batch) * (1 + 9 * job.rank)

    return job.fit(Net(loss), batches(job.rank, 20, 32))


@program(warns=["nonfinite"])
def a_batch_whose_labels_are_all_ignored(job):
    own = batches(job.rank)
    own[3][1][:] = -100 if job.rank else 0
    return job.fit(Net(), own)


@program(warns=["nonfinite"])
def a_validation_that_logs_nan_and_collects_outputs(job):
    class Collecting(Net):
        def on_validation_epoch_start(self):
            self.outputs = defaultdict(list)

        def validation_step(self, batch, batch_idx):
            self.outputs["logits"].append(self(batch[0]))
            self.log("rare class", self.outputs["logits"][-1][batch[1] == 7].mean())

        def on_validation_epoch_end(self):
            journal(job, len(self.outputs["logits"]))

    return job.fit(Collecting(), batches(job.rank), batches(9, 3), max_epochs=2)


@program(ranks=1, warns=["nonfinite"])
def a_test_that_returns_nan_asks_for_no_training_loader(job):
    class Tested(Net):
        def train_dataloader(self):
            raise AssertionError("the training data is not on this machine")

        def test_step(self, batch, batch_idx):
            return self(batch[0]) * NAN

    job.trainer().test(model := Tested(), DataLoader(Ready(batches(0)), batch_size=None), verbose=False)
    return model


@program
def a_statistic_that_the_step_writes_into_a_buffer(job):
    def loss(self, batch, _):
        each = F.cross_entropy(self(batch[0]), batch[1], reduction="none")
        self.by_class.copy_(torch.zeros(5).index_add(0, batch[1], each.detach()) / batch[1].bincount(minlength=5))
        return each.mean()

    model = Net(loss)
    model.register_buffer("by_class", torch.zeros(5))
    return job.fit(model, batches(job.rank), max_epochs=2)
