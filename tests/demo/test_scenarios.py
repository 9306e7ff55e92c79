"""Each founding report, staged by ``nanwatch demo NAME`` on two ranks, ends with its answer."""

import re
import subprocess
import sys
from dataclasses import dataclass

import pytest

from lightning_nanwatch import read_incidents
from lightning_nanwatch.cli import main
from tests.support.ranks import launch

NAMES = [
    "bad-device",
    "broken-link",
    "detection-scatter",
    "drifting-layer",
    "exploding-loss",
    "hang",
    "transient",
    "validation-only",
]


@dataclass
class Outcome:
    codes: list
    output: str
    incidents: list

    @property
    def verdict(self):
        return self.output.partition("Verdict:")[2]

    @property
    def losses(self):
        return [float(each) for each in re.findall(r"^Step \d+: loss (\S+)", self.output, re.MULTILINE)]


def demo(folder, name, *options, world=2):
    exits = launch(lambda _: main(["demo", name, f"--trainer.default_root_dir={folder}", *options]), world)
    assert not any(each.code for each in exits), [each.error or each.output for each in exits]
    print(exits[0].output)
    return Outcome([each.value for each in exits], exits[0].output, read_incidents(folder))


def test_broken_link_is_caught_while_still_finite(tmp_path):
    run = demo(tmp_path, "broken-link")
    (incident,) = run.incidents
    assert (run.codes, incident.kind, incident.step) == ([1, 1], "link_fault", 0)
    assert "IOMMU" in run.verdict
    assert "ACS" in run.verdict


def test_broken_link_has_the_reported_symptom_and_its_nan_is_the_links_too(tmp_path):
    run = demo(tmp_path, "broken-link", "--nanwatch.silence=[link_fault]")
    incident = run.incidents[-1]
    assert run.losses[0] < run.losses[1] < run.losses[2]
    assert (run.codes, incident.kind, incident.cause, incident.step) == ([1, 1], "nonfinite", "link", 2)


def test_validation_only(tmp_path):
    run = demo(tmp_path, "validation-only")
    (incident,) = run.incidents
    assert (run.codes, incident.stage, incident.ranks, incident.batch_idx) == ([0, 0], "validate", [1], 2)
    assert "'val_loss'" in run.verdict
    assert "Buffers: finite on every rank" in run.verdict


@pytest.mark.parametrize("name", ["broken-link", "validation-only"])
def test_one_device_is_spared(tmp_path, name):
    run = demo(tmp_path, name, "--trainer.devices=1", "--trainer.strategy=auto", world=1)
    assert (run.codes, run.incidents) == ([0], [])
    assert "no incident" in run.verdict


def test_transient(tmp_path):
    run = demo(tmp_path, "transient")
    (incident,) = run.incidents
    assert (incident.ranks, incident.cause, incident.module) == ([1], "transient", "key_encoder.down.conv")
    assert (run.codes, incident.step, incident.action) == ([0, 0], 17, "skip")
    assert "pass when rerun" in run.verdict
    assert "all finite, queue included" in run.verdict


@pytest.mark.slow
def test_bad_device_as_a_real_command(tmp_path):
    command = [sys.executable, "-m", "lightning_nanwatch", "demo", "bad-device"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    print(result.stdout, result.stderr)
    assert result.returncode == 1
    (incident,) = read_incidents(tmp_path)
    assert (incident.ranks, incident.cause, incident.module) == ([0], "device", "layer2.conv")
    assert "this device fails where its peers pass" in result.stdout
    assert "Traceback" not in result.stderr


def test_exploding_loss(tmp_path):
    run = demo(tmp_path, "exploding-loss")
    first, last = run.incidents[0], run.incidents[-1]
    assert (first.kind, first.severity, last.kind, last.severity) == ("loss_spike", "warning", "nonfinite", "error")
    assert first.step < last.step
    assert any(1e6 < loss < float("inf") for loss in run.losses)
    assert run.codes == [1, 1]
    assert "was stopped" in run.verdict


@pytest.mark.slow
def test_drifting_layer(tmp_path):
    run = demo(tmp_path, "drifting-layer")
    (incident,) = run.incidents
    assert (run.codes, incident.kind, incident.ranks, incident.module) == ([0, 0], "rank_outlier", [1], "layer2.norm")
    assert 58 <= incident.onset <= 66


def test_detection_scatter(tmp_path):
    run = demo(tmp_path, "detection-scatter")
    assert re.search(r"\[0\]\[0\] .* channels", run.output)
    assert re.search(r"\[1\]\[0\]\['boxes'\] .* boxes are cut", run.output)
    assert "[1][0]['image_id'] is a 0-dim tensor" in run.output
    assert (run.codes, run.incidents) == ([0, 0], [])
    assert run.losses[-1] < run.losses[0] / 2
    assert "Warning" not in run.output


def test_help_and_a_wrong_name_list_the_scenarios(capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--help"])
    assert main(["demo", "bad-gpu"]) == 2
    for text in capsys.readouterr():
        assert re.findall(r"^  ([a-z][a-z-]+) {2,}\w", text, re.MULTILINE) == NAMES


@pytest.mark.slow
def test_a_hang_is_explained_with_its_key_and_its_line(tmp_path):
    options = [f"--trainer.default_root_dir={tmp_path}", "--nanwatch.hang_timeout=3"]
    assert all(each.code or each.value for each in launch(lambda _: main(["demo", "hang", *options])))
    (incident,) = (each for each in read_incidents(tmp_path) if each.severity != "note")
    assert incident.ranks == [0] and "'epoch_seconds'" in incident.message and incident.source.startswith("faults.py")
