"""Weights and buffers that change outside a step, and the checkpoints that are written from them."""

import os
import signal

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_nanwatch import NanWatch, read_incidents
from tests.end_to_end.corpus.state import divide_by_zero, with_statistic
from tests.support.models import NAN, Net, alarms, batches, finite, fit, hooks, same, spoiled, the_alarm
from tests.support.ranks import run_ranks


def holds_finite_weights(path):
    return finite(torch.load(path)["state_dict"])


@pytest.mark.parametrize("policy", ["raise", "warn", "rollback"])
@pytest.mark.slow
def test_rank_0_alone_never_replaces_a_good_file_with_a_bad_one(tmp_path, policy):
    def save(trainer, module, outputs, batch, batch_idx):
        if not trainer.is_global_zero:
            return trainer.strategy.barrier()
        module.head.bias.data[0] *= NAN if batch_idx == 3 else 1
        trainer.save_checkpoint(tmp_path / "only.ckpt")

    results = run_ranks(
        lambda rank: fit(tmp_path, Net(), batches(rank), [NanWatch(policy), hooks(on_train_batch_end=save)]), timeout=40
    )
    assert holds_finite_weights(tmp_path / "only.ckpt")
    assert (alarms(tmp_path)[0].ranks, alarms(tmp_path)[0].action) == ([0], policy)
    assert [each.error is None for each in results] == [policy != "raise"] * 2
    assert policy != "rollback" or torch.equal(*(each.state["head.weight"] for each in results))


def test_a_signal_during_a_rerun_saves_the_real_weights(tmp_path):
    def job(rank):
        calls = []

        def loss(self, batch, batch_idx):
            calls.append(batch_idx)
            if calls.count(3) == 2 and batch_idx == 3:
                self.head.weight.data.zero_()  # only the rerun's copy
                os.kill(os.getpid(), signal.SIGUSR1)
            return self.loss(batch)

        model = Net(loss)
        signal.signal(signal.SIGUSR1, lambda *_: model.trainer.save_checkpoint(tmp_path / "requeue.ckpt"))
        return fit(tmp_path, model, spoiled(0, 0), [NanWatch("skip")]), fit(tmp_path, Net(), batches(0, 3), [])

    ((watched, before),) = run_ranks(job, 1)
    saved = torch.load(tmp_path / "requeue.ckpt")["state_dict"]
    assert (watched.steps, the_alarm(tmp_path).cause) == (6, "data")
    assert same(saved, {name: before.state[name] for name in saved})


def test_a_statistic_that_training_never_reads_is_a_note(tmp_path):
    callbacks = lambda: [NanWatch(), hooks(on_train_epoch_end=divide_by_zero)]  # noqa: E731
    results = run_ranks(lambda rank: fit(tmp_path, with_statistic(), batches(rank), callbacks(), max_epochs=2))
    assert [each.steps for each in results] == [12, 12]
    assert [(each.severity, each.path) for each in read_incidents(tmp_path)] == [("note", "recall")]


def test_a_buffer_that_training_reads_fails_the_next_step_and_the_good_checkpoint_is_put_back(tmp_path):
    def job(rank):
        model = with_statistic(loss=lambda self, batch, _: self.loss(batch) * (1 + self.recall.sum()))
        spoil = hooks(on_train_epoch_end=lambda t, module: divide_by_zero(t, module) if t.current_epoch else None)
        callbacks = [NanWatch(), spoil, ModelCheckpoint(tmp_path / "saved", "{epoch}", save_last=True)]
        return fit(tmp_path, model, batches(rank), callbacks, max_epochs=3, enable_checkpointing=True).error

    assert all((each.step, each.cause, each.path) == (12, "state", "recall") for each in run_ranks(job))
    good = {path.name for path in (tmp_path / "saved").iterdir() if holds_finite_weights(path)}
    assert good == {"epoch=0.ckpt", "last.ckpt"}
    assert not list(tmp_path.rglob("last_sound_checkpoints"))


def test_running_statistics_written_outside_a_step_stay_guarded(tmp_path):
    spoil = lambda: hooks(on_train_epoch_end=lambda _, module: module.body[1].running_var.fill_(NAN))  # noqa: E731
    results = run_ranks(lambda rank: fit(tmp_path, Net(), batches(rank), [NanWatch(), spoil()], max_epochs=2))
    assert all((each.steps, each.error.path) == (6, "body.1.running_var") for each in results)


def test_a_buffer_that_the_step_spoils_and_never_reads_is_a_note_with_its_sample(tmp_path):
    def loss(self, batch, _):
        self.recall += batch[0][:, :3].sum(0)
        return self.loss([batch[0].nan_to_num(), batch[1]])

    results = run_ranks(lambda rank: fit(tmp_path, with_statistic(loss=loss), spoiled(rank, 1), [NanWatch("skip")]))
    assert [each.steps for each in results] == [6, 6]
    drift, note = read_incidents(tmp_path)  # Each rank adds its own data to the buffer.
    assert (drift.kind, note.severity, note.ranks, note.step) == ("replica_drift", "note", [1], 3)
    assert [each["position"] for each in note.samples] == [2]
