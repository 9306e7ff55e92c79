"""Samplers and streams that do not add up to one pass over one dataset, on real ranks."""

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
    random_split,
)

from lightning_nanwatch import NanWatch, read_incidents
from tests.support.models import OWN, Net, Ready, Stream, Validated, alarms, batches, dataset, fit, samples, the_alarm
from tests.support.ranks import run_ranks


def seeded(seed):
    return torch.Generator().manual_seed(seed)


class Hidden(BatchSampler):
    """Keeps its sampler where Lightning does not look for one."""

    def __init__(self, sampler):
        self.inner = BatchSampler(sampler, 8, False)

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


class Prefetcher:
    def __init__(self, loader):
        self.wrapped = loader

    def __iter__(self):
        return iter(self.wrapped)

    def __len__(self):
        return len(self.wrapped)


class Columns(Dataset):
    def __init__(self, x, y):
        self.columns = {"x": x, "y": y}

    def __len__(self):
        return len(self.columns["x"])

    def __getitem__(self, index):
        return self.columns["x"][index], self.columns["y"][index]


class Windows(Dataset):
    def __init__(self, sequence):
        self.sequence = sequence

    def __len__(self):
        return len(self.sequence) // 6

    def __getitem__(self, index):
        window = self.sequence[6 * index : 6 * index + 6]
        return window, window[:3].argmax()


class Unshuffled(Stream):
    """Has an epoch that nothing depends on, as Hugging Face's streams do."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch


def sampled(sampler):
    return DataLoader(dataset(), 8, sampler=sampler)


FAULTS = {
    "subset then sampler": ("split_mismatch", lambda r: (DataLoader(Subset(dataset(), range(r, 96, 2)), 8), {})),
    "slice then sampler": (
        "split_mismatch",
        lambda r: (DataLoader(TensorDataset(*(t[r::2] for t in samples(96))), 8), {}),
    ),
    "sampler then sampler": ("split_mismatch", lambda r: (sampled(SubsetRandomSampler(range(r, 96, 2))), {})),
    "unseeded split": (
        "split_mismatch",
        lambda r: (DataLoader(random_split(dataset(), [80, 16], seeded(r))[0], 8), {}),
    ),
    "unseeded split in a wrapper": (
        "split_mismatch",
        lambda r: (DataLoader(Ready(random_split(dataset(), [80, 16], seeded(r))[0]), 8), {}),
    ),
    "sliced columns": ("split_mismatch", lambda r: (DataLoader(Columns(*(t[r::2] for t in samples(96))), 8), {})),
    "sliced sequence": ("split_mismatch", lambda r: (DataLoader(Windows(samples(96)[0].view(2, -1)[r]), 8), {})),
    "seed by rank": ("split_mismatch", lambda r: (sampled(DistributedSampler(dataset(), 2, r, seed=r)), {})),
    "partial overlap": ("split_mismatch", lambda r: (sampled(range(32 * r, 64 + 32 * r)), OWN)),
    "no sharding": ("duplicate_data", lambda r: (DataLoader(dataset(), 8, True, generator=seeded(r)), OWN)),
    "hidden sampler": (
        "repeated_order",
        lambda r: (DataLoader(dataset(), batch_sampler=Hidden(DistributedSampler(dataset(), 2, r))), OWN),
    ),
    "wrapped loader": ("repeated_order", lambda r: (Prefetcher(sampled(DistributedSampler(dataset(), 2, r))), OWN)),
}
HEALTHY = {
    "seeded split": lambda r: (DataLoader(random_split(dataset(), [81, 15], seeded(0))[0], 9, True), {}),
    "wrapped split": lambda r: (
        DataLoader(Ready(random_split(dataset(), [80, 16], seeded(0))[0]), 8),
        {},
    ),
    "columns": lambda r: (DataLoader(Columns(*samples(96)), 8, True), {}),
    "sequence": lambda r: (DataLoader(Windows(samples(96)[0].flatten()), 8, True), {}),
    "stream with an epoch": lambda r: (DataLoader(Unshuffled(batches(r)), batch_size=None), {}),
    "oversampled": lambda r: (DataLoader(Subset(dataset(), [*range(96), *range(0, 96, 2)]), 36, True), {}),
    "own shards": lambda r: (DataLoader(Subset(dataset(), range(r, 96, 2)), 8, True), OWN),
    "own datasets": lambda r: (DataLoader(dataset(seed=r), 8, True), OWN),
    "unshuffled": lambda r: (sampled(DistributedSampler(dataset(), 2, r, shuffle=False)), {}),
    "replacement": lambda r: (sampled(WeightedRandomSampler([1.0] * 96, 96, generator=seeded(r))), {}),
}


def test_each_faulty_split_draws_its_one_warning_and_healthy_ones_none(tmp_path):
    cases = {name: make for name, (_, make) in FAULTS.items()} | HEALTHY

    def job(rank):
        for name, make in cases.items():
            data, options = make(rank)
            fit(tmp_path / name, Net(), data, max_epochs=3, **options)

    run_ranks(job)
    found = {name: [(each.kind, each.ranks) for each in alarms(tmp_path / name)] for name in cases}
    assert found == {name: [(FAULTS[name][0], [0, 1])] if name in FAULTS else [] for name in cases}


class WorkerAware(Stream):
    def __iter__(self):
        return iter(self.items[get_worker_info().id :: 2])


@pytest.mark.parametrize(("stream", "kinds"), [(Stream, ["duplicate_data"]), (WorkerAware, [])])
def test_workers_that_repeat_each_other(tmp_path, stream, kinds):
    def job(rank):
        data = DataLoader(stream(batches(rank)), batch_size=None, num_workers=2)
        fit(tmp_path, Net(), data, accumulate_grad_batches=2)

    run_ranks(job)
    assert [each.kind for each in alarms(tmp_path)] == kinds


@pytest.mark.parametrize(("count", "own_seed"), [(31, False), (30, True)])
def test_notes_on_padding_and_shared_noise(tmp_path, count, own_seed):
    def job(rank):
        model = Validated(dropout=0.2)
        torch.manual_seed(rank * own_seed)
        fit(tmp_path, model, DataLoader(dataset(), 8), val=DataLoader(dataset(count), 8), max_epochs=2)

    run_ranks(job, 3)
    notes = read_incidents(tmp_path)
    assert [(each.kind, each.severity) for each in notes] == [("shared_rng", "note"), ("padded_eval", "note")] * (
        not own_seed
    )
    assert own_seed or "repeats 2 of 31 samples" in notes[1].message


def test_a_kind_can_be_silenced_or_made_fatal(tmp_path):
    def job(rank):
        quiet = fit(tmp_path / "quiet", Net(), batches(0), [NanWatch(silence=["duplicate_data"])])
        return quiet.error, fit(tmp_path / "fatal", Net(), batches(0), [NanWatch(fatal=["duplicate_data"])]).error.kind

    assert run_ranks(job) == [(None, "duplicate_data")] * 2
    assert not alarms(tmp_path / "quiet")
    assert the_alarm(tmp_path / "fatal").action == "raise"
