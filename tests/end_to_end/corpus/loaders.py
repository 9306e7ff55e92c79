"""Programs whose loaders, schedules and optimizers notice an extra call, or a reference that is kept."""

import copy
import multiprocessing

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset

from tests.end_to_end.corpus.harness import program
from tests.support.models import Net, Ready, dataset, hooks


def records():
    return list(zip(*dataset().tensors, strict=True))


@program
def a_dataset_that_counts_its_loads_in_shared_memory(job):
    loads = multiprocessing.Value("i", 0)

    class Counted(Ready):
        def __getitem__(self, index):
            loads.value += 1
            return self.items[index]

    model = job.fit(Net(), DataLoader(Counted(records()), 8, True, num_workers=1, worker_init_fn=lambda _: None))
    assert loads.value == 48
    return model


@program
def a_dataset_that_is_a_list_with_its_own_lookup(job):
    class Lazy(list):
        def __getitem__(self, index):
            return super().__getitem__(index)

    return job.fit(Net(), DataLoader(Lazy(records()), 8, shuffle=True), max_epochs=3)


@program
def a_schedule_that_draws_random_numbers(job):
    noise = np.random.default_rng(0)

    class Jittered(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: noise.uniform(0.5, 1))
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    return job.fit(Jittered(), DataLoader(dataset(), 8), max_epochs=2)


@program(ranks=1)
def loaders_with_persistent_workers_made_anew_for_each_epoch(job):
    class Reloading(Net):
        def train_dataloader(self):
            return DataLoader(Subset(dataset(), range(16)), 8, num_workers=1, persistent_workers=True)

    return job.fit(Reloading(), None, reload_dataloaders_every_n_epochs=1, max_epochs=4)


@program(ranks=1)
def a_shallow_copy_of_the_loader_with_another_sampler(job):
    def read_three(trainer, _):
        loader = copy.copy(trainer.train_dataloader)
        vars(loader)["batch_sampler"] = [[1, 2, 3]]
        assert len(next(iter(loader))[0]) == 3

    return job.fit(Net(), DataLoader(dataset(), 8), callbacks=[hooks(on_train_epoch_end=read_three)])


@program(ranks=1)
def an_optimizer_of_ones_own_made_anew_for_each_epoch(job):
    class Own(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    restart = hooks(on_train_epoch_start=lambda trainer, _: trainer.strategy.setup_optimizers(trainer))
    model = Net(optimizer=lambda parameters: Own(parameters, 0.01))
    return job.fit(model, DataLoader(dataset(16), 8), callbacks=[restart], max_epochs=4)
