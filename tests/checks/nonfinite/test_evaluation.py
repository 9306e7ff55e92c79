"""Non-finite outputs, logged values and metrics in validation and test, on real ranks."""

import pytest
import torch
from torchmetrics import MeanSquaredError, PearsonCorrCoef

from lightning_nanwatch import NanWatch
from tests.support.models import (
    INF,
    NAN,
    Net,
    Validated,
    alarms,
    batches,
    fit,
    hooks,
    loader,
    make_trainer,
    spoiled,
    the_alarm,
)
from tests.support.ranks import run_ranks


def test_validation_names_rank_batch_and_key_with_unequal_counts(tmp_path):
    def job(rank):
        val = batches(rank, 2 + 3 * rank)
        if rank == 1:
            val[3][1][:] = -100
        return fit(tmp_path, Validated(), batches(rank), val=val, max_epochs=2)

    assert all(each.steps == 12 for each in run_ranks(job))
    incident = the_alarm(tmp_path)
    assert (incident.stage, incident.severity, incident.ranks, incident.batch_idx) == ("validate", "warning", [1], 3)
    assert incident.count == 2
    assert "'val_loss'" in incident.message
    assert "finite on every rank" in incident.message


def test_a_test_output_is_checked_and_damaged_buffers_are_named(tmp_path):
    def job(rank):
        model = Validated()
        model.body[1].running_var[0] = NAN
        make_trainer(tmp_path, use_distributed_sampler=False).test(model, loader(batches(rank)), verbose=False)

    incident = the_alarm(tmp_path, job)
    assert (incident.stage, incident.cause, incident.path) == ("test", "state", "output['loss']")
    assert "body.1.running_var" in incident.message


def test_a_logged_metric_is_checked_and_returned_targets_are_not(tmp_path):
    class Regression(Net):
        def __init__(self):
            super().__init__()
            self.error = MeanSquaredError()

        def validation_step(self, batch, batch_idx):
            self.error.update(self(batch[0])[:, 0], batch[1].nan_to_num())
            self.log("error", self.error)
            return {"targets": batch[1].clone()}

    def job(rank):
        val = [(x, y.float().masked_fill(y == 0, NAN)) for x, y in spoiled(rank, 1, 2)]
        fit(tmp_path, Regression(), batches(rank), val=val)

    incident = the_alarm(tmp_path, job)
    assert (incident.ranks, incident.batch_idx, incident.path) == ([1], 2, "logged metric 'error'")


@pytest.mark.parametrize(("metric", "ranks"), [(MeanSquaredError, [1]), (PearsonCorrCoef, [0, 1])])
def test_a_logged_metric_that_overflows_or_computes_to_nan(tmp_path, metric, ranks):
    class Measured(Net):
        def validation_step(self, batch, batch_idx):
            self.metric.update(torch.zeros(8), batch[0][:, 1])
            self.log("score", self.metric)

    def job(rank):
        model = Measured()
        model.metric = metric()
        fit(tmp_path, model, batches(rank), val=spoiled(rank, 1 if ranks == [1] else None, value=INF))

    incident = the_alarm(tmp_path, job)
    assert (incident.severity, incident.ranks, incident.path) == ("warning", ranks, "logged metric 'score'")


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_validation_epoch_end"])
def test_a_minimum_reset_to_infinity_and_returned_targets_are_quiet(tmp_path, hook):
    class Tracking(Net):
        def training_step(self, batch, batch_idx):
            self.least.clamp_(max=batch[0].min())
            return self.loss(batch)

        def validation_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "last": batch[2][:, -1], "targets": batch[2][1:].flip(0)}

    def job(rank):
        model = Tracking()
        model.register_buffer("least", torch.zeros(()))
        reset = hooks(**{hook: lambda _, module: module.least.fill_(INF)})
        val = [[*each, torch.full((8, 4), NAN)] for each in batches(rank)]
        return fit(tmp_path, model, batches(rank), [NanWatch(), reset], val=val, max_epochs=2).steps

    assert run_ranks(job) == [12, 12]
    assert not alarms(tmp_path)
