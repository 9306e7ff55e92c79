"""Each founding report, as the plain script in ``examples/``, ends with its answer."""

import re
import runpy
import sys

import pytest

from tests.support.models import alarms, the_alarm
from tests.support.ranks import ROOT, launch
from tests.support.scripts import attached

pytestmark = pytest.mark.slow


def example(folder, name, world=2, **options):
    def job(_):
        sys.path.insert(0, str(ROOT / "examples"))
        with attached(folder, **options):
            runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")

    exits = launch(job, world)
    print(*(each.output + (each.error or "") for each in exits))
    return [each.code for each in exits], exits[0].output + (exits[0].error or "")


def test_broken_link(tmp_path):
    codes, _ = example(tmp_path, "broken_link")
    incident = the_alarm(tmp_path)
    assert (codes, incident.kind, incident.step) == ([1, 1], "link_fault", 0) and "IOMMU" in incident.message


def test_validation_only(tmp_path):
    codes, output = example(tmp_path, "validation_only")
    incident = the_alarm(tmp_path)
    assert (codes, incident.stage, incident.ranks, incident.batch_idx) == ([0, 0], "validate", [1], 2)
    assert "Validation loss nan" in output and "CrossEntropyLoss" in incident.summary


def test_transient(tmp_path):
    codes, output = example(tmp_path, "transient", on_nonfinite="skip", watch_layers=True)
    incident = the_alarm(tmp_path)
    assert (incident.ranks, incident.cause, incident.module) == ([1], "transient", "key_encoder.layer.conv")
    assert (codes, incident.step) == ([0, 0], 17) and "The queue is finite" in output


def test_bad_device(tmp_path):
    codes, _ = example(tmp_path, "bad_device")
    incident = the_alarm(tmp_path)
    assert (codes, incident.ranks, incident.cause, incident.module) == ([1, 1], [0], "device", "layer.conv")


def test_exploding_loss(tmp_path):
    codes, output = example(tmp_path, "exploding_loss")
    first, *_, last = alarms(tmp_path)
    assert (codes, first.kind, last.kind) == ([1, 1], "loss_spike", "nonfinite") and first.step < last.step
    assert any(float(each) > 1e6 for each in re.findall(r"^Step \d+: loss (\S+)", output, re.MULTILINE))
    assert "successfully" not in output


def test_detection_scatter(tmp_path):
    codes, output = example(tmp_path, "detection_scatter", world=1)
    assert codes == [1] and "chunk expects" in output and "inputs[1][0]['image_id']" in output
    assert the_alarm(tmp_path).summary == "nn.DataParallel cannot split this batch"
