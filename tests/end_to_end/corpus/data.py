"""Programs whose ranks have unequal or unusual data."""

import random
from dataclasses import dataclass

import numpy as np
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from tests.end_to_end.corpus.harness import program
from tests.support.models import Net, Validated, batches, dataset, hooks, loader


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def stream(rank, count):
    return DataLoader(Stream(batches(rank, count)), batch_size=None)


@program
def unequal_shards_bounded_by_steps(job):
    return job.fit(Net(), batches(job.rank, 4 + 3 * job.rank), max_steps=17, max_epochs=-1)


@program
def unequal_shards_with_the_short_one_on_rank_1(job):
    return job.fit(Net(), batches(job.rank, 6 - job.rank), max_steps=20, max_epochs=-1)


@program(ranks=3)
def unequal_streams_bounded_by_steps(job):
    return job.fit(Net(), stream(job.rank, 3 + job.rank), max_steps=14, max_epochs=-1)


@program
def unequal_shards_stopped_by_a_shared_decision(job):
    def stop(trainer, *_):
        trainer.should_stop = trainer.strategy.broadcast(trainer.global_step >= 13)

    return job.fit(Net(), batches(job.rank, 4 + job.rank), callbacks=[hooks(on_train_batch_end=stop)], max_epochs=-1)


@program
def unequal_streams_with_validation_by_steps(job):
    options = {"max_steps": 16, "max_epochs": -1, "val_check_interval": 4, "check_val_every_n_epoch": None}
    return job.fit(Validated(), batches(job.rank, 5 + job.rank), batches(9, 2), **options)


@program
def unequal_shards_with_whole_accumulation_windows(job):
    return job.fit(Net(), batches(job.rank, 4 + 2 * job.rank), max_steps=9, max_epochs=-1, accumulate_grad_batches=2)


@program
def unequal_shards_cut_to_one_length(job):
    return job.fit(Net(), stream(job.rank, 5 + job.rank), limit_train_batches=5, max_epochs=2)


class LocallyValidated(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))


@program
def unequal_validation_shards(job):
    return job.fit(LocallyValidated(norm=nn.Identity), batches(job.rank), batches(9, 2 + 3 * job.rank), max_epochs=2)


@program
def loaders_that_grow_with_each_epoch(job):
    class Growing(Net):
        def train_dataloader(self):
            return DataLoader(dataset(32 * (self.current_epoch + 1)), 8, shuffle=True)

    return job.fit(Growing(), None, reload_dataloaders_every_n_epochs=1, max_epochs=3)


@program
def two_loaders_of_different_lengths(job):
    data = CombinedLoader({"a": loader(batches(job.rank, 3)), "b": loader(batches(job.rank + 2, 7))}, "max_size")
    model = Net(lambda self, batch, _: sum(self.loss(part) for part in batch.values() if part is not None))
    return job.fit(model, data, use_distributed_sampler=False, max_epochs=2)


@program
def a_step_that_fetches_two_batches(job):
    class Fetching(Net):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0]) + self.loss(next(dataloader_iter)[0])

    return job.fit(Fetching(), batches(job.rank), max_epochs=2)


@program
def noise_from_every_generator(job):
    def loss(self, batch, _):
        noise = torch.randn(8, 6) * random.gauss(0, 0.1) + 0.1 * np.random.randn()
        return self.loss([batch[0] + noise, batch[1]])

    return job.fit(Net(loss, dropout=0.3), batches(job.rank))


@program
def shuffled_data_from_workers(job):
    return job.fit(Net(), DataLoader(dataset(), 8, shuffle=True, num_workers=1, persistent_workers=True), max_epochs=2)


@dataclass
class Example:
    inputs: torch.Tensor
    labels: torch.Tensor
    names: list
    weights: np.ndarray


@program
def a_batch_of_objects_that_the_step_changes(job):
    def loss(self, batch, _):
        batch.names.pop()
        return self.loss([batch.inputs.mul_(2), batch.labels]) * float(batch.weights.mean())

    return job.fit(Net(loss), [Example(x, y, list("abcdefgh"), np.ones(8)) for x, y in batches(job.rank)])


@program
def an_accumulation_schedule_with_a_short_last_window(job):
    schedule = GradientAccumulationScheduler({0: 4, 1: 2, 2: 1})
    return job.fit(Net(), batches(job.rank, 7), callbacks=[schedule], max_epochs=3)


@program(ranks=1)
def a_window_too_large_to_keep(job):
    data = DataLoader(range(14), batch_size=None, collate_fn=lambda i: [*batches(i, 1)[0], torch.ones(8, 1 << 20)])
    return job.fit(Net(), data, accumulate_grad_batches=14)


@program(ranks=1)
def a_step_that_returns_nothing_at_times(job):
    return job.fit(Net(lambda self, batch, index: None if index % 3 == 1 else self.loss(batch)), batches(0))


@program
def a_field_that_only_some_samples_have(job):
    def extras(count):
        return [torch.ones(2) if job.rank and index % 3 else None for index in range(count)]

    data = [[x, y, extras(len(x))] for x, y in batches(job.rank)]
    return job.fit(Net(lambda self, batch, _: self.loss(batch[:2])), data)


@program
def a_key_that_only_some_batches_have(job):
    extra = [{"depth": torch.ones(8)} if (step + job.rank) % 2 else {} for step in range(8)]
    data = [{"x": x, "y": y, **more} for (x, y), more in zip(batches(job.rank, 8), extra, strict=True)]
    return job.fit(Net(lambda self, batch, _: self.loss((batch["x"], batch["y"]))), data)
