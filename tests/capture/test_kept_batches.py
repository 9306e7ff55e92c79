"""The batches that are kept for a rerun: how many, for how long, and what is said of one that is gone."""

import gc
import random
import weakref

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_nanwatch import NanWatch
from lightning_nanwatch.capture import kept_batches
from lightning_nanwatch.capture.packed import Packer, unpacked
from lightning_nanwatch.utils.batches import map_leaves, select
from tests.support.faults import kink
from tests.support.models import INF, NAN, Net, Validated, batches, finite, fit, hooks, samples, the_alarm
from tests.support.ranks import run_ranks


@pytest.mark.parametrize(("mebibytes", "most"), [(40, 6), (150, 2)])
def test_kept_batches_stay_within_the_bound_and_go_before_validation(tmp_path, mebibytes, most):
    def job(rank):
        made, alive = [], {"training": [], "validation": []}

        def batch(index):
            made.append(weakref.ref(large := torch.empty(8, mebibytes << 17, dtype=torch.uint8)))
            return [*batches(index, 1)[0], large]

        def count(stage):
            gc.collect()
            alive[stage].append(sum(each() is not None for each in made))

        counter = hooks(
            on_train_batch_end=lambda *_: count("training"), on_validation_start=lambda *_: count("validation")
        )
        data = DataLoader(range(10), batch_size=None, collate_fn=batch)
        fit(tmp_path, Validated(), data, [NanWatch(), counter], val=batches(9, 1), accumulate_grad_batches=10)
        return alive

    (alive,) = run_ranks(job, 1)
    assert (max(alive["training"]), alive["validation"]) == (most, [0])


@pytest.mark.parametrize(("index", "is_gone"), [(1, True), (7, False)])
def test_a_bad_input_has_its_rank_batch_and_position_even_when_its_batch_is_gone(tmp_path, index, is_gone):
    def job(rank):
        kept_batches.MOST_BYTES = 1
        x, y = samples(64, rank)
        x[8 * index + 5, 2] *= NAN if rank == 1 else 1
        data, options = DataLoader(TensorDataset(x, y), 8), {"use_distributed_sampler": False}
        return fit(tmp_path, Net(), data, [NanWatch("skip")], accumulate_grad_batches=8, **options).state

    assert all(map(finite, run_ranks(job)))
    incident = the_alarm(tmp_path)
    assert (incident.ranks, incident.batch_idx, incident.path) == ([1], index, "batch[0]")
    assert incident.samples == [{"rank": 1, "position": 5, "index": 8 * index + 5, "id": None}]
    assert (incident.cause, "could not be tested" in incident.details["Cause"]) == (
        "unknown" if is_gone else "data",
        is_gone,
    )


def test_a_bad_computation_in_a_batch_that_is_gone_says_what_was_not_tested(tmp_path):
    def job(rank):
        kept_batches.MOST_BYTES = 1
        fit(tmp_path, Net(kink(0, [2])), batches(rank, 8), accumulate_grad_batches=8)

    incident = the_alarm(tmp_path, job)
    assert (incident.ranks, incident.batch_idx, incident.origin, incident.bundle) == ([0], 2, "backward", None)
    assert "the line, the sample and the cause could not be tested" in incident.details["Cause"]


@pytest.mark.parametrize("seed", range(30))
def test_a_packed_outline_shows_just_the_samples_that_are_not_finite(seed):
    chance, packer = random.Random(seed), Packer(torch.device("cpu"))
    size, dtype = chance.randint(2, 9), chance.choice([torch.float16, torch.float32, torch.float64])
    rows = torch.full(
        [size, *(chance.randint(10, 12) for _ in range(chance.randint(0, 2)))], torch.finfo(dtype).max, dtype=dtype
    )
    bad = sorted(chance.sample(range(size), chance.randint(0, 2)))
    for position in bad:
        rows[position : position + 1].view(-1)[-1] = chance.choice([NAN, INF, -INF])
    batch = {"x": rows.transpose(0, 1) if rows.ndim > 1 and chance.random() < 0.5 else rows}
    left = map_leaves(kept_batches.outline(batch, size), lambda _, leaf: unpacked(packer.pack(leaf)))
    assert [each for each in range(size) if not select(left, [each], size)["x"].isfinite().all()] == bad
