"""A warning reruns nothing. It names what it can see, and its bundle gives the rest."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_nanwatch import NanWatch, read_incidents, replay_bundle
from tests.support.models import NAN, Net, alarms, batches, fit, make_trainer, the_alarm
from tests.support.ranks import ROOT, run_ranks
from tests.support.records import OnRecords, in_order, line_of, named, records


class Relative(OnRecords):
    """A target of 1e-4 makes a spike, and looks like any other."""

    def __init__(self):
        super().__init__(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.01), norm=nn.Identity)

    def loss(self, batch):
        error = self(batch["x"])[:, 0] - batch["y"]
        return (error / batch["y"]).square().mean()  # the division


def targets(count=240, **special):
    rows = records(count)
    return [row | {"y": torch.tensor(special.get(f"at_{i}", 1.0 + row["y"].item()))} for i, row in enumerate(rows)]


def replayed(folder, incident, make_model):
    (report,) = run_ranks(lambda _: replay_bundle(folder / "nanwatch" / incident.bundle, make_model()), 1)
    return report.outcome, report.source, [(each["index"], each["id"]) for each in report.samples]


@pytest.mark.parametrize("world", [1, 2])
def test_the_replay_of_a_spike_gives_the_line_and_the_sample(tmp_path, world):
    def job(rank):
        fit(tmp_path, Relative(), in_order(targets(at_101=1e-4), rank, world), gradient_clip_val=1)

    incident = the_alarm(tmp_path, job, world)
    assert (incident.ranks, incident.samples, incident.cause) == ([101 % world], [], "unknown")
    line = line_of("the division", __file__)
    assert replayed(tmp_path, incident, Relative) == ("reproduced", line, [(101, "scan_101.npy")])


def test_diagnose_always_reruns_a_warning_in_the_run(tmp_path):
    def job(rank):
        data = in_order(targets(at_101=1e-4), rank)
        fit(tmp_path, Relative(), data, [NanWatch(diagnose="always")], gradient_clip_val=1)

    incident = the_alarm(tmp_path, job)
    assert (incident.action, incident.cause, named(incident)) == ("warn", "data", [(101, "scan_101.npy")])
    assert incident.source == line_of("the division", __file__)


def test_the_steps_outputs_can_show_the_sample(tmp_path):
    class Returning(Relative):
        def training_step(self, batch, batch_idx):
            each = ((self(batch["x"])[:, 0] - batch["y"]) / batch["y"]).square()
            return {"loss": each.mean(), "each": each.detach()}

    def job(rank):
        fit(tmp_path, Returning(), in_order(targets(at_101=1e-4), rank), gradient_clip_val=1)

    incident = the_alarm(tmp_path, job)
    assert named(incident) == [(101, "scan_101.npy")] and "output['each']" in incident.details["Value"]


def test_a_spike_that_ends_as_no_warning_leaves_nothing_under_logger_false(tmp_path):
    def job(rank):
        for factor in (lambda at: 100 if at % 4 == 3 else 1, lambda at: 100 if (at + 2 * rank) % 4 == 3 else 1):
            model = Net(lambda self, batch, at, factor=factor: self.loss(batch) * factor(at))
            fit(tmp_path, model, batches(rank, 60), logger=False)

    run_ranks(job)
    assert not list(tmp_path.iterdir())


def test_one_bundle_stays_free_for_a_failed_step(tmp_path):
    def job(rank):
        rows = targets(800, at_101=1e6, at_301=-1e6, at_501=2e6)
        rows[701]["x"] = torch.full((6,), NAN)
        model = Net(lambda self, batch, _: F.mse_loss(self(batch["x"])[:, 0], batch["y"]), norm=nn.Identity)
        fit(tmp_path, model, in_order(rows, rank), gradient_clip_val=1)

    run_ranks(job)
    found = [(each.kind, each.bundle) for each in read_incidents(tmp_path)]
    assert found == [
        ("loss_spike", "step_6"),
        ("loss_spike", "step_18"),
        ("loss_spike", None),
        ("nonfinite", "step_43"),
    ]


class Weighted(OnRecords):
    def on_validation_epoch_start(self):
        self.losses = []

    def validation_step(self, batch, batch_idx):
        each = F.cross_entropy(self(batch["x"]), batch["y"], reduction="none")
        self.losses.append(each * batch["tokens"] / batch["tokens"])  # the tokens
        self.log("val_loss", self.losses[-1].mean())


def with_tokens():
    return [row | {"tokens": 5 * (index != 37)} for index, row in enumerate(records())]


@pytest.mark.parametrize("stage", ["fit", "validate"])
def test_the_replay_of_an_evaluation_gives_the_line_and_the_sample(tmp_path, stage):
    def job(rank):
        loaders = [in_order(records(), rank)] * (stage == "fit") + [in_order(with_tokens(), rank)]
        getattr(make_trainer(tmp_path), stage)(Weighted(), *loaders)

    incident = the_alarm(tmp_path, job)
    assert (incident.ranks, incident.batch_idx, incident.samples) == ([1], 2, [])
    line = line_of("the tokens", __file__)
    assert replayed(tmp_path, incident, Weighted) == ("reproduced", line, [(37, "scan_37.npy")])


def test_a_nan_that_is_only_warned_of_names_its_sample_with_no_rerun(tmp_path):
    def job(rank):
        calls = []
        model = Net(lambda self, batch, at: calls.append(at) or OnRecords.loss(self, batch))
        fit(tmp_path, model, in_order(records(x={37: torch.full((6,), NAN)}), rank), [NanWatch("warn")])
        return calls

    assert run_ranks(job) == [list(range(6))] * 2
    assert named(alarms(tmp_path)[0]) == [(37, "scan_37.npy")]


def test_a_bundle_of_format_3_opens():
    (report,) = run_ranks(lambda _: replay_bundle(ROOT / "tests/fixtures/format_3/step_6", Relative()), 1)
    assert (report.outcome, [each["index"] for each in report.samples]) == ("reproduced", [101])


def test_an_outliers_bundle_of_format_4_opens():
    (report,) = run_ranks(lambda _: replay_bundle(ROOT / "tests/fixtures/format_4/outlier", Net()), 1)
    assert (report.outcome, "gives the same loss" in report.message) == ("reproduced", True)
