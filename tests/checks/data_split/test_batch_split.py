"""Faults in how batches are split between real ranks."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_nanwatch import NanWatch
from tests.support.models import Net, Stream, alarms, batches, dataset, fit, samples, the_alarm
from tests.support.ranks import launch, run_ranks


def test_the_table_at_the_start(tmp_path):
    exits = launch(lambda rank: fit(tmp_path, Net(), DataLoader(dataset(), 8), max_epochs=2, accumulate_grad_batches=2))
    table = "NanWatch: 2 ranks, global batch 32 (2 micro-batches of 16)\n  rank  device  batch size  batches\n"
    assert exits[0].output.count(table + "  0     cpu     8           6\n  1     cpu     8           6\n") == 1
    assert "An epoch has 3 updates, against 6 on one device" in exits[0].output
    assert "NanWatch" not in exits[1].output


def test_an_epoch_that_is_cut_short_is_not_set_against_one_devices(tmp_path):
    exits = launch(lambda rank: fit(tmp_path, Net(), DataLoader(dataset(), 8), limit_train_batches=4))
    assert "An epoch has 4 updates.\n" in exits[0].output


@pytest.mark.parametrize(("sources", "twins"), [([0, 0], [0, 1]), ([5, 1, 5], [0, 2])])
def test_duplicate_data(tmp_path, sources, twins):
    def job(rank):
        fit(tmp_path, Net(), DataLoader(Stream(batches(sources[rank])), batch_size=None))

    incident = the_alarm(tmp_path, job, len(sources))
    assert (incident.kind, incident.severity, incident.ranks) == ("duplicate_data", "warning", twins)
    assert incident.count == 4


def test_duplicate_data_in_one_of_two_loaders(tmp_path):
    def job(rank):
        data = {name: DataLoader(Stream(batches(seed, 14)), batch_size=None) for name, seed in [("a", rank), ("b", 7)]}
        fit(tmp_path, Net(lambda self, batch, _: self.loss(batch["a"]) + self.loss(batch["b"])), data)

    assert the_alarm(tmp_path, job).kind == "duplicate_data"


def test_another_dtype_on_one_rank(tmp_path):
    def job(rank):
        data = [{"x": x.double() if rank == 2 else x, "y": y} for x, y in batches(rank)]
        fit(tmp_path, Net(lambda self, batch, _: self.loss((batch["x"].float(), batch["y"]))), data)

    incident = the_alarm(tmp_path, job, 3)
    assert (incident.kind, incident.ranks) == ("batch_mismatch", [2])
    assert "batch['x']: float64" in incident.message


def test_badly_unequal_sizes(tmp_path):
    incident = the_alarm(tmp_path, lambda rank: fit(tmp_path, Net(), batches(rank, size=[32, 8][rank])))
    assert (incident.kind, incident.ranks) == ("batch_mismatch", [1])


@pytest.mark.parametrize(
    ("norm", "sync", "kinds"),
    [(nn.BatchNorm1d, False, ["small_batch"]), (nn.BatchNorm1d, True, []), (nn.LayerNorm, False, [])],
)
def test_tiny_batches_matter_only_to_unsynced_batchnorm(tmp_path, norm, sync, kinds):
    run_ranks(lambda rank: fit(tmp_path, Net(norm=norm), batches(rank, size=2), [NanWatch(sync_batchnorm=sync)]))
    assert [each.kind for each in alarms(tmp_path)] == kinds


def test_tiny_batches_are_not_added_up_under_accumulation(tmp_path):
    run_ranks(lambda rank: fit(tmp_path, Net(), batches(rank, size=2), accumulate_grad_batches=3))
    assert the_alarm(tmp_path).kind == "small_batch"


def test_a_time_first_stream_is_counted_by_its_loaders_batch_size(tmp_path):
    def job(rank):
        def time_first(rows):
            return torch.stack(rows).expand(5 + 20 * rank, -1, -1)

        data = DataLoader(Stream(samples(48, rank)[0]), 8, collate_fn=time_first)
        fit(tmp_path, Net(lambda self, batch, _: self(batch.mean(0)).square().mean()), data)

    assert "global batch 16" in launch(job)[0].output
    assert not alarms(tmp_path)


def test_one_sample_is_reported_although_batchnorm_throws(tmp_path):
    exits = launch(lambda rank: fit(tmp_path, Net(), [*batches(rank, 3), samples(1 if rank else 8)]))
    assert "Expected more than 1 value per channel" in exits[1].error
    incident = the_alarm(tmp_path)
    assert (incident.kind, incident.ranks, incident.module, incident.step) == ("small_batch", [1], "body.1", 3)


def test_detection_batches(tmp_path):
    def job(rank):
        torch.manual_seed(rank)
        data = [
            (
                [torch.randn(3, 6 + index + rank, 6) for index in range(5)],
                [{"boxes": torch.rand(index + rank, 4), "image_id": torch.tensor(index)} for index in range(5)],
            )
            for _ in range(5)
        ]
        fit(tmp_path, Net(lambda self, b, _: self(torch.stack([x.mean((0, 1)) for x in b[0]])).square().mean()), data)

    exits = launch(job)
    assert [each.code for each in exits] == [0, 0]
    assert "global batch 10" in exits[0].output
    assert not alarms(tmp_path)
