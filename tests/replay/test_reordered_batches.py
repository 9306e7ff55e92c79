"""Datasets and hooks that put a batch in another order than its indices were drawn in."""

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, Subset, default_collate

from tests.support.models import NAN, fit, the_alarm
from tests.support.records import OnRecords, named, records

BACKWARDS = range(95, -1, -1)


class Fetching:
    def __init__(self, order, noise):
        self.rows, self.order, self.noise = records(x={37: torch.full((6,), NAN)}), order, noise

    def __len__(self):
        return len(self.rows)

    def fetch(self, indices):
        return [self.rows[i] | {"x": self.rows[i]["x"] + self.noise * torch.rand(6)} for i in self.order(indices)]


class Listing(Fetching):
    def __getitems__(self, indices):
        return self.fetch(indices)


class Batching(Fetching):
    def __getitem__(self, indices):
        return default_collate(self.fetch(indices))


def loader_of(dataset):
    if isinstance(dataset, Batching):
        return DataLoader(dataset, None, sampler=BatchSampler(BACKWARDS, 8, False))
    return DataLoader(Subset(dataset, range(96)), 8, sampler=BACKWARDS)


@pytest.mark.parametrize("kind", [Listing, Batching])
@pytest.mark.parametrize(("order", "noise"), [(sorted, 0), (list, 0.1)])
def test_a_dataset_that_fetches_whole_batches(tmp_path, kind, order, noise):
    fit(tmp_path, OnRecords(), loader_of(kind(order, noise)))
    assert named(the_alarm(tmp_path)) == [(37, "scan_37.npy")]


@pytest.mark.parametrize("change", [lambda each: each.flip(0), lambda each: each])
def test_a_hook_that_reorders_the_batch_in_place(tmp_path, change):
    class Model(OnRecords):
        def on_train_batch_start(self, batch, _):
            batch.update({key: change(each) for key, each in batch.items()})

    rows = [{"x": each["x"], "y": each["y"]} for each in records(x={37: torch.full((6,), NAN)})]
    fit(tmp_path, Model(), DataLoader(rows, 8))
    assert named(the_alarm(tmp_path)) == [(37, None)]
