"""Ranks that disagree about the dataset, workers that share a seed, and samplers whose order is lost."""

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch import seed_everything
from torch.utils.data import DataLoader, Dataset, Sampler, WeightedRandomSampler, default_collate

from lightning_nanwatch import NanWatch, read_incidents
from tests.support.models import Net, alarms, dataset, fit, same, samples, the_alarm
from tests.support.ranks import run_ranks

X, Y = samples(96)


class Labelled(Dataset):
    """It works out each record as it is loaded, so that no attribute shows what it holds."""

    def __init__(self, label=lambda index: Y[index], noise=lambda: 0, length=96):
        self.label, self.noise, self.length = label, noise, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return X[index] + self.noise(), self.label(index)


def test_labels_or_lengths_that_differ(tmp_path):
    def job(rank):
        fit(tmp_path / "labels", Net(), DataLoader(Labelled(lambda i: (Y[i] + (rank == 2)) % 3), 8, True), max_epochs=2)
        fit(tmp_path / "length", Net(), DataLoader(Labelled(length=96 - (rank == 1)), 8))

    run_ranks(job, 3)
    labels, length = the_alarm(tmp_path / "labels"), the_alarm(tmp_path / "length")
    assert (labels.kind, labels.ranks, labels.path[-3:]) == (
        "split_mismatch",
        [2],
        "[1]",
    ) and "hashes" in labels.message
    assert "96 on ranks 0, 2; 95 on rank 1" in " ".join(length.message.split())


def test_labels_that_are_random_or_are_reordered_by_collate_are_no_fault(tmp_path):
    def job(rank):
        own = np.random.default_rng(rank)
        fit(tmp_path, Net(), DataLoader(Labelled(lambda _: own.integers(3)), 8, True), max_epochs=3)
        by_label = lambda rows: default_collate(sorted(rows, key=lambda row: row[1]))  # noqa: E731
        fit(tmp_path, Net(), DataLoader(Labelled(), 8, True, collate_fn=by_label), max_epochs=3)

    run_ranks(job)
    assert not alarms(tmp_path)


def test_augmentation_is_no_fault_and_the_check_leaves_no_trace(tmp_path):
    (tmp_path / "noise").write_bytes(bytes(range(256)) * 400)

    def job(rank):
        outcomes = []
        for callbacks in ([], [NanWatch()]):
            with open(tmp_path / "noise", "rb", buffering=0) as file:
                own = np.random.default_rng(rank)
                data = Labelled(noise=lambda own=own, file=file: own.normal() * torch.rand(()) + file.read(1)[0] / 999)
                outcomes.append(fit(tmp_path, Net(), DataLoader(data, 8), callbacks, max_epochs=2))
        return same(outcomes[0].state, outcomes[1].state) and torch.equal(outcomes[0].random, outcomes[1].random)

    assert all(run_ranks(job)) and not alarms(tmp_path)


def kinds(folder):
    return [each.kind for each in read_incidents(folder)]


def test_workers_that_share_a_seed(tmp_path):
    def job(rank):
        noisy = Labelled(noise=lambda: np.random.rand())
        for name, data, workers in [("shared", noisy, False), ("plain", dataset(), False), ("apart", noisy, True)]:
            seed_everything(1, workers, verbose=False)
            fit(tmp_path / name, Net(), DataLoader(data, 8, num_workers=1))

    run_ranks(job)
    assert [kinds(tmp_path / name) for name in ("shared", "plain", "apart")] == [["shared_rng"], [], []]
    assert "workers=True" in read_incidents(tmp_path)[0].message


def test_workers_that_the_users_function_seeds_are_not_judged(tmp_path):
    def job(rank):
        noisy = Labelled(noise=lambda: np.random.rand())
        fit(tmp_path, Net(), DataLoader(noisy, 8, num_workers=1, worker_init_fn=lambda _: np.random.seed(rank)))

    run_ranks(job)
    assert kinds(tmp_path) == []


class Backwards(Sampler):
    def __init__(self, start=95, stride=1):
        self.indices = range(start, -1, -stride)

    def __iter__(self):
        return iter(self.indices)

    def __len__(self):
        return len(self.indices)


def test_samplers_that_lightning_shards(tmp_path):
    def job(rank):
        own = Backwards(95 - rank, 2)
        for name, sampler in [("lost", Backwards()), ("random", WeightedRandomSampler([1] * 96, 96)), ("twice", own)]:
            fit(tmp_path / name, Net(), DataLoader(dataset(), 8, sampler=sampler))
        fit(tmp_path / "own", Net(), DataLoader(dataset(), 8, sampler=own), use_distributed_sampler=False)

    run_ranks(job)
    assert [kinds(tmp_path / name) for name in ("lost", "random", "own")] == [["sampler_replaced"], [], []]
    assert "Backwards gave 95, 94, 93, 92 first" in read_incidents(tmp_path / "lost")[0].message
    assert (
        the_alarm(tmp_path / "twice").kind == "split_mismatch" and "Backwards" in the_alarm(tmp_path / "twice").message
    )


def test_two_views_that_each_rank_augments_in_its_own_fixed_way_are_no_fault(tmp_path):
    def job(rank):
        class Views(Labelled):
            def __getitem__(self, index):
                return X[index] + rank, X[index] - rank, Y[index]

        model = Net(lambda self, batch, _: F.cross_entropy(self(batch[0] + batch[1]), batch[2]))
        fit(tmp_path, model, DataLoader(Views(), 8, True), max_epochs=3)

    run_ranks(job)
    assert not alarms(tmp_path)
