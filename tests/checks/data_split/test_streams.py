"""Streams that the ranks do or do not share out, and streams whose batches are time-first."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from lightning_nanwatch.checks.data_split.judge_datasets import same_stream
from tests.support.models import Net, Stream, alarms, fit, samples, the_alarm
from tests.support.ranks import run_ranks

RECORDS = list(zip(*samples(240), strict=True))


def shuffled(items, seed):
    return random.Random(seed).sample(items, len(items))


@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.slow
def test_a_whole_stream_in_another_order_on_each_rank(tmp_path, world):
    def job(rank):
        fit(tmp_path / "whole", Net(), DataLoader(Stream(shuffled(RECORDS, rank)), 8), max_epochs=2)
        fit(tmp_path / "sharded", Net(), DataLoader(Stream(shuffled(RECORDS[rank::world], rank)), 8), max_epochs=2)
        fit(tmp_path / "drawn", Net(), DataLoader(Stream(random.Random(rank).choices(RECORDS, k=240)), 8))

    run_ranks(job, world)
    assert (the_alarm(tmp_path / "whole").kind, the_alarm(tmp_path / "whole").ranks) == (
        "duplicate_data",
        [*range(world)],
    )
    assert not alarms(tmp_path / "sharded") and not alarms(tmp_path / "drawn")


@pytest.mark.parametrize("world", [2, 4, 16])
def test_only_repeats_that_are_across_ranks_count(world):
    for seed in range(20):
        draw, population = random.Random(seed), list(range(10 ** (2 + seed % 3)))
        drawn = {rank: draw.choices(population, k=500) for rank in range(world)}
        rounds = {
            rank: [each for _ in range(3) for each in draw.sample(population, len(population))] for rank in range(world)
        }
        assert same_stream(drawn) is None and same_stream(rounds).ranks == list(range(world))


@pytest.mark.parametrize(
    ("has_labels", "sizes", "found"), [(True, [8, 8], []), (False, [8, 8], []), (True, [2, 8], ["batch_mismatch"])]
)
def test_a_time_first_stream_is_judged_by_its_batch_size(tmp_path, has_labels, sizes, found):
    def job(rank):
        def batch():
            x = torch.randn(9 + 30 * rank, sizes[rank], 6)
            return x, (x[0] if has_labels else x)[..., :3].argmax(-1)

        def loss(self, batch, _):
            return self.loss((batch[0].mean(0), batch[1] if has_labels else batch[1][0]))

        model = Net(loss, norm=torch.nn.Identity)
        torch.manual_seed(rank)
        fit(tmp_path, model, DataLoader(Stream([batch() for _ in range(6)]), batch_size=None))

    run_ranks(job)
    assert [each.kind for each in alarms(tmp_path) if each.kind != "rank_outlier"] == found


def test_a_field_that_all_ranks_share_or_that_holds_the_rank_decides_nothing(tmp_path):
    def job(rank):
        own = [(x, y, torch.arange(day, day + 24.0)) for day, (x, y) in enumerate(RECORDS[rank::2])]
        marked = [(x, y, torch.full((24,), rank)) for x, y in shuffled(RECORDS, rank)]
        for name, rows in {"calendar": own, "marked": marked}.items():
            model = Net(lambda self, batch, _: F.cross_entropy(self(batch[0]), batch[1]))
            fit(tmp_path / name, model, DataLoader(Stream(rows), 8))

    run_ranks(job)
    assert not alarms(tmp_path / "calendar") and the_alarm(tmp_path / "marked").kind == "duplicate_data"
