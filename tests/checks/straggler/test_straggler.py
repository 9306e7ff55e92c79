"""A rank that keeps the others waiting."""

import re
import time

import numpy as np
import pytest
from torch.utils.data import DataLoader

from lightning_nanwatch.callbacks.nan_watch import NanWatch
from lightning_nanwatch.checks.straggler.judge import Stragglers
from lightning_nanwatch.records.table import Table
from tests.support.models import OWN, Net, Ready, alarms, as_is, batches, curve, fit, the_alarm
from tests.support.ranks import run_ranks


def first_finding(data, step, on_accelerator=True, **sizes):
    judge, world = Stragglers(on_accelerator), data.shape[1]
    sizes = {
        "batch_size": [8] * world,
        "values": [80] * world,
        "between": [0] * world,
        "until_collective": [0] * world,
    } | sizes
    tables = (Table.of(data_wait=d, step_time=s, **sizes) for d, s in zip(data, step, strict=True))
    return next(filter(None, map(judge.judge, tables)), None)


@pytest.mark.parametrize("world", [2, 3, 64])
@pytest.mark.parametrize("seed", range(3))
def test_the_judge(world, seed):
    draw, guilty = np.random.default_rng(seed), seed % world
    data, step = draw.lognormal(-7, 0.5, (200, world)), draw.lognormal(-2, 0.05, (200, world))
    only = np.eye(world)[guilty]
    slow, bursts = step * (1 + 0.6 * only), data + 0.6 * only * (np.arange(200) % 4 == 0)[:, None]
    assert first_finding(data, step) is None
    assert (first_finding(data, slow).ranks, first_finding(data, slow).cause) == ([guilty], "unknown")
    assert (first_finding(bursts, step).ranks, first_finding(bursts, step).cause) == ([guilty], "data")
    assert first_finding(data, slow, batch_size=8 + 4 * only) is None
    assert first_finding(data, slow, values=80 + 24 * only) is None
    assert first_finding(data, slow, on_accelerator=False) is None
    pauses = 30 * only * np.isin(np.arange(200), [0, 1, 2, 50, 51, 100, 150])[:, None]
    assert first_finding(data, step + pauses) is None
    assert first_finding(data + pauses, step) is None


class SlowDisk(Ready):
    def __getitem__(self, index):
        time.sleep(0.08)
        return self.items[index]


@pytest.mark.parametrize(("world", "cause"), [(2, "unknown"), (3, "data")])
def test_a_slow_rank_is_named_and_a_larger_batch_is_not(tmp_path, world, cause):
    def job(rank):
        def loss(self, batch, _):
            time.sleep(0.08 * (rank == 1 and cause != "data"))
            self.log("synced", 1.0, sync_dist=True)
            return self.loss(batch)

        for name, size in (("slow", 8), ("larger", 320 if rank == 1 else 8)):
            kind = SlowDisk if (rank, cause, name) == (1, "data", "slow") else Ready
            data = DataLoader(kind(batches(rank, 28, size)), None, collate_fn=as_is)
            fit(
                tmp_path / name,
                Net(loss),
                data,
                [NanWatch(silence=["batch_mismatch", "rank_outlier"])],
                log_every_n_steps=1,
                **OWN,
            )

    run_ranks(job, world)
    incident = the_alarm(tmp_path / "slow")
    assert (incident.kind, incident.ranks, incident.cause) == ("straggler", [1], cause)
    assert re.search(r"lost [6-9]\d% of their time", incident.details["Found"])
    assert (curve(tmp_path / "slow", "rank_1", "nanwatch/data_wait")[9] > 0.07) == (cause == "data")
    assert not alarms(tmp_path / "larger")
