"""One real rank comes to the end of its training before the others."""

import pytest
from torch.utils.data import DataLoader

from lightning_nanwatch import NanWatch, read_incidents
from tests.support.models import OWN, Net, Stream, Validated, alarms, batches, fit, hooks, the_alarm
from tests.support.ranks import launch, run_ranks


def test_unequal_lengths_stop_the_run_when_a_rank_waits_for_one_that_has_run_out(tmp_path):
    results = run_ranks(lambda rank: fit(tmp_path, Net(), batches(rank, 5 if rank == 1 else 6)), 3)
    assert all((each.steps, each.error.kind, each.error.ranks) == (5, "uneven_batches", [1]) for each in results)
    assert "rank 1 had 5 batches" in the_alarm(tmp_path).message
    assert "6 on ranks 0, 2; 5 on rank 1" in read_incidents(tmp_path)[0].message


@pytest.mark.parametrize("meets", ["validation", "checkpoint", "a synced log"])
@pytest.mark.parametrize("short", [0, 1])
@pytest.mark.slow
def test_unequal_lengths_in_a_run_by_steps_stop_it_only_at_a_collective(tmp_path, meets, short):
    def job(rank):
        model = Validated(
            lambda self, b, _: (
                self.log("one", 1.0, on_step=False, on_epoch=True, sync_dist=meets == "a synced log"),
                self.loss(b),
            )[1]
        )
        options = {
            "val": batches(9, 2) if meets == "validation" else None,
            "enable_checkpointing": meets == "checkpoint",
        }
        return fit(
            tmp_path, model, batches(rank, 4 if rank == short else 6), max_steps=20, max_epochs=-1, **options
        ).error

    assert all((each.kind, each.ranks) == ("uneven_batches", [short]) for each in run_ranks(job, timeout=25))


def test_unequal_lengths_that_are_never_passed(tmp_path):
    def job(rank):
        return [fit(tmp_path, Net(), batches(rank, 5 + rank), max_steps=steps).steps for steps in (3, 5)]

    assert run_ranks(job) == [[3, 5]] * 2
    assert not alarms(tmp_path)


class Boastful(Stream):
    def __len__(self):
        return 9


@pytest.mark.parametrize(
    ("counts", "accumulate", "stream"),
    [([4, 7], 1, Stream), ([7, 4, 7], 3, Stream), ([5, 4, 4], 2, Stream), ([7, 0], 1, Stream), ([7, 4], 3, Boastful)],
)
def test_a_stream_that_runs_dry_ends_every_rank(tmp_path, counts, accumulate, stream):
    def job(rank):
        data = DataLoader(stream(batches(rank, counts[rank])), batch_size=None)
        return fit(tmp_path, Validated(), data, val=batches(rank), accumulate_grad_batches=accumulate, **OWN).error

    dry = [rank for rank, count in enumerate(counts) if count == min(counts)]
    assert all((each.kind, each.ranks) == ("uneven_batches", dry) for each in run_ranks(job, len(counts), timeout=15))
    assert f"had {min(counts)} batches" in the_alarm(tmp_path).message


def test_streams_of_one_length_and_streams_cut_short_are_quiet(tmp_path):
    def job(rank):
        for count, options in [(5, {}), (5 + rank, {"limit_train_batches": 5}), (5 + rank, {"max_steps": 5})]:
            data = DataLoader(Stream(batches(rank, count)), batch_size=None)
            assert fit(tmp_path, Net(), data, max_epochs=2, **options).error is None

    run_ranks(job)
    assert not alarms(tmp_path)


class Fetching(Net):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


@pytest.mark.parametrize(("counts", "dry"), [([6, 4], [1]), ([4, 4], None)])
def test_a_step_that_fetches_its_own_batch(tmp_path, counts, dry):
    def job(rank):
        error = fit(tmp_path, Fetching(), DataLoader(Stream(batches(rank, counts[rank])), batch_size=None)).error
        return error and error.ranks

    assert run_ranks(job, timeout=20) == [dry, dry]
    assert [each.kind for each in alarms(tmp_path)] == ["uneven_batches"] * bool(dry)


def stopping(ranks, hook):
    def stop(trainer, *_):
        trainer.should_stop |= trainer.global_rank in ranks and trainer.global_step >= 3

    return [NanWatch(), hooks(**{hook: stop})]


@pytest.mark.parametrize(
    ("guilty", "hook", "validates"),
    [(0, "on_train_batch_end", False), (1, "on_train_batch_end", True), (1, "on_train_epoch_end", False)],
)
def test_should_stop_on_one_rank_is_named_and_hangs_no_other(tmp_path, guilty, hook, validates):
    def job(rank):
        val = batches(rank) if validates else None
        return fit(tmp_path, Validated(), batches(rank), stopping([guilty], hook), val=val, max_epochs=3).error

    other = launch(job, timeout=25)[1 - guilty]
    told = other.error or other.value.message
    assert "should_stop" in told and f"rank {guilty}" in told


def test_should_stop_on_every_rank_is_quiet(tmp_path):
    def job(rank):
        return [
            fit(tmp_path, Validated(), batches(rank), stopping([0, 1], hook), val=batches(rank), max_epochs=3).steps
            for hook in ("on_train_batch_end", "on_train_epoch_end")
        ]

    assert run_ranks(job) == [[3, 6]] * 2
    assert not alarms(tmp_path)
