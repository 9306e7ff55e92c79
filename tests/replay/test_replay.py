"""Replay bundles, and stored formats that must open in every later release."""

import sys
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F

from lightning_nanwatch import read_incidents, replay_bundle
from lightning_nanwatch.cli import main
from lightning_nanwatch.engine import bundles
from lightning_nanwatch.records.bundle import Bundle
from tests.support.models import Net, batches, fit, the_alarm
from tests.support.ranks import ROOT, launch, run_ranks

FIXTURES = ROOT / "tests" / "fixtures"


@dataclass
class Example:
    x: torch.Tensor
    y: torch.Tensor
    names: list


class Faulty(Net):
    epsilon = 0.0

    def __init__(self, weight=1.0):
        super().__init__(dropout=0.1)
        self.save_hyperparameters()

    def training_step(self, batch, batch_idx):
        logits = self(batch.x)
        self.log("mean", self.all_gather(logits).mean(), sync_dist=True, batch_size=8)
        return F.cross_entropy(logits / (batch.x.abs().sum(1, keepdim=True) + self.epsilon), batch.y)


class Mended(Faulty):
    epsilon = 1e-3


def record(folder, rank):
    data = [Example(x, y, ["a"] * 8) for x, y in batches(rank)]
    data[3].x[5] *= rank == 0
    fit(folder, Faulty(2.0), data)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    incident = the_alarm(folder, lambda rank: record(folder, rank))
    assert f"nanwatch replay {folder}/nanwatch/step_3 --model tests.replay.test_replay.Faulty" in incident.message
    return folder / "nanwatch" / incident.bundle


def command(*arguments):
    (only,) = launch(lambda _: main(["replay", *map(str, arguments)]), 1)
    assert only.error is None, only.error
    return only.value, only.output


def test_a_bundle_is_plain_data(bundle):
    assert [path.name for path in bundle.iterdir()] == ["bundle.pt"]
    stored = torch.load(bundle / "bundle.pt", weights_only=True)
    assert (stored["format"], stored["rank"], stored["hyperparameters"]) == (4, 1, {"weight": 2.0})
    assert stored["versions"]["torch"] == torch.__version__
    assert not stored["batch"][".x"][5].any()


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--model", "tests.replay.test_replay.Faulty"], 1, "Reproduced: step 3 of rank 1"),
        (["--model", f"{__file__}:Mended"], 0, "Fixed"),
        (["--model", "tests.replay.test_replay.Mended", "--precision", "bf16-mixed"], 0, "Not reproduced here"),
        ([], 2, "recorded from tests.replay.test_replay.Faulty"),
        (["--model", "no.such.Thing"], 2, "cannot load"),
        (["--model", "tests.replay.test_replay.Faulty", "--device", "cuda:99"], 2, "cannot be used"),
    ],
)
def test_the_command(bundle, arguments, status, text):
    code, output = command(bundle, *arguments)
    assert (code, text in output) == (status, True), output


def test_from_a_config_and_from_a_truncated_bundle(bundle, tmp_path):
    (tmp_path / "run.yaml").write_text("model:\n  class_path: tests.replay.test_replay.Faulty\n")
    assert command(bundle, "--config", tmp_path / "run.yaml")[0] == 1
    (tmp_path / "bundle.pt").write_bytes((bundle / "bundle.pt").read_bytes()[:999])
    code, output = command(tmp_path, "--config", tmp_path / "run.yaml")
    assert (code, "is truncated" in output) == (2, True)


def test_a_pass_on_the_cpu_does_not_clear_a_gpu_and_the_bundle_imports_nothing(bundle, tmp_path):
    stored = Bundle.read(bundle)
    replace(stored, device_type="cuda", layout=[*stored.layout[:3], "this", "Example"]).write(tmp_path / "bundle.pt")

    def job(_):
        model = Mended()
        weights = model.head.weight.clone()
        outcome = replay_bundle(tmp_path, model, "cpu").outcome
        return outcome, "this" in sys.modules, torch.equal(weights, model.head.weight), model._trainer

    assert run_ranks(job, 1) == [("not reproduced here", False, True, None)]


def test_weights_beyond_the_size_limit_are_left_out(tmp_path):
    def job(rank):
        bundles.MAX_BUNDLE_BYTES = 700
        record(tmp_path, rank)

    stored = Bundle.read(tmp_path / "nanwatch" / the_alarm(tmp_path, job).bundle)
    assert (stored.parameters, len(stored.batch)) == ({}, 2)


def test_format_1_still_opens():
    (incident,) = read_incidents(FIXTURES / "format_1")
    assert (incident.schema, incident.cause, incident.ranks, incident.bundle) == (1, "computation", [1], "step_3")
    outcomes = run_ranks(
        lambda _: [replay_bundle(FIXTURES / "format_1/step_3", m()).outcome for m in (Faulty, Mended)], 1
    )
    assert outcomes == [["reproduced", "fixed"]]
