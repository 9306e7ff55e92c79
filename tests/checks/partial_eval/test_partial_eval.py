"""Results that cover one rank's share."""

import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter, EarlyStopping
from torch.utils.data import DataLoader

from lightning_nanwatch import NanWatch, read_incidents
from tests.support.models import Validated, batches, dataset, fit, make_trainer
from tests.support.ranks import launch, run_ranks


def found(folder):
    return [each for each in read_incidents(folder) if each.kind == "partial_eval"]


class Scored(Validated):
    def __init__(self, reduces):
        super().__init__()
        self.reduces, self.kept = reduces, []

    def validation_step(self, batch, batch_idx):
        self.kept.append(loss := self.loss(batch))
        self.log("val_loss", loss, sync_dist=self.reduces)
        self.log("of_one_step", loss, on_step=True, on_epoch=False)

    def on_validation_epoch_end(self):
        kept = torch.stack(self.kept)
        self.log("worst", (self.all_gather(kept) if self.reduces else kept).max())


@pytest.mark.parametrize("world", [2, 3])
def test_a_result_that_was_never_reduced(tmp_path, world):
    def job(rank):
        for name, reduces, monitor in [("note", False, None), ("warning", False, "val_loss"), ("quiet", True, "worst")]:
            callbacks = [NanWatch(), *([EarlyStopping(monitor)] if monitor else [])]
            fit(tmp_path / name, Scored(reduces), batches(rank), callbacks, batches(rank + 9, 2), max_epochs=2)

    output = launch(job, world)[0].output
    (note,), (warning,) = found(tmp_path / "note"), found(tmp_path / "warning")
    assert (note.severity, warning.severity, found(tmp_path / "quiet")) == ("note", "warning", [])
    assert f"on rank {world - 1}" in note.details["Found"] and "of_one_step" not in note.message
    assert "For 'worst' a mean over ranks would be wrong too" in note.details["Next"]
    assert "EarlyStopping" in warning.details["Effect"] and output.count("NanWatch notes") == 1


class Writer(BasePredictionWriter):
    def write_on_batch_end(self, *_):
        pass


class Sharing(Validated):
    def on_predict_epoch_end(self):
        self.everything = getattr(self, "all_" + "gather")(torch.ones(1))


def test_predictions_that_nothing_takes_care_of(tmp_path):
    def job(rank):
        for name, model, others in [
            ("lost", Validated(), []),
            ("written", Validated(), [Writer()]),
            ("shared", Sharing(), []),
        ]:
            make_trainer(tmp_path / name, [NanWatch(), *others]).predict(model, DataLoader(dataset(50), 8))

    run_ranks(job, 3)
    assert [len(found(tmp_path / name)) for name in ("lost", "written", "shared")] == [1, 0, 0]
    assert "Of 50 samples, trainer.predict returns 17 on ranks 0, 1; 16 on rank 2" in found(tmp_path)[0].message


class Counting(Validated):
    def __init__(self, syncs):
        super().__init__()
        self.syncs = syncs

    def training_step(self, batch, batch_idx):
        self.log("train_loss", loss := self.loss(batch), on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        self.log("train_acc", 0.4 + self.global_rank / 10, sync_dist=self.syncs)
        self.log("epoch_time", 3.0 + self.global_rank)


def test_a_figure_of_a_training_epoch(tmp_path):
    run_ranks(
        lambda rank: [fit(tmp_path / str(syncs), Counting(syncs), batches(rank)).steps for syncs in (False, True)]
    )
    (note,) = found(tmp_path / "False")
    assert (note.path, note.severity, found(tmp_path / "True")) == ("train_acc", "note", [])
    assert "train_loss" not in note.message and "epoch_time" not in note.message


class OnRankZero(Scored):
    def on_validation_epoch_end(self):
        kept = torch.stack(self.kept)
        kept = self.all_gather(kept) if self.gathers else kept
        if self.trainer.is_global_zero:
            self.log("worst", kept.max(), rank_zero_only=True)


def test_a_figure_that_only_one_rank_logs(tmp_path):
    def job(_):
        for name, gathers, is_sharded in [("share", False, True), ("gathered", True, True), ("whole", False, False)]:
            (model := OnRankZero(True)).gathers = gathers
            trainer = make_trainer(tmp_path / name, [NanWatch()], use_distributed_sampler=is_sharded)
            trainer.validate(model, DataLoader(dataset(48), 8), verbose=False)

    run_ranks(job)
    (note,) = found(tmp_path / "share")
    assert (note.path, note.ranks) == ("worst", [0]) and "Only rank 0 logs 'worst'" in note.message
    assert not found(tmp_path / "gathered") and not found(tmp_path / "whole")
