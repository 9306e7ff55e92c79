"""When the pack's own measuring or judging fails, a healthy run goes on and a bad update is still refused."""

import os
from contextlib import nullcontext
from unittest import mock

import pytest

from lightning_nanwatch import NanWatch
from lightning_nanwatch.records.internal_errors import STRICT
from tests.end_to_end.corpus.optimizers import stepping_when
from tests.support.models import Net, alarms, batches, finite, fit, same, spoiled
from tests.support.ranks import launch

#: Each is made to raise. The run may be stopped in place of a skip only where judging itself fails.
MEASURING = [
    "capture.gradient_tap.total_norm",
    "capture.step_watcher.StepWatcher.reduced_norm",
    "capture.step_watcher.loss_of",
    "capture.buffers.Buffers.measure",
    "capture.weights.Weights.measure",
    "comm.exchange.Exchange._write",
    "utils.tensors._plain_norm",
    "checks.nonfinite.steps.examine_step",
    "checks.nonfinite.steps.judge_step",
    "checks.nonfinite.diagnosis.Diagnosis.explain",
    "checks.divergence.spikes.SpikeWarnings.judge",
]
JUDGING = ["checks.nonfinite.steps.StepJudge.judge", "checks.nonfinite.steps.StepJudge.is_clean"]


def broken(name):
    return mock.patch(f"lightning_nanwatch.{name}", side_effect=ArithmeticError("out of order"))


def model_for(manual):
    return stepping_when(lambda *_: True) if manual else Net()


@pytest.mark.parametrize(("victims", "manual"), [([0, 1], False), ([1], False), ([0], False), ([0, 1], True)])
def test_a_failure_in_measuring_changes_no_decision(tmp_path, victims, manual):
    def job(rank):
        del os.environ[STRICT]
        data, wrong = spoiled(rank, 1), []
        never = fit(tmp_path, model_for(manual), data[:3] + data[4:], []).state
        for name in MEASURING:
            with broken(name) if rank in victims else nullcontext():
                outcome = fit(tmp_path / name, model_for(manual), data, [NanWatch("skip", diagnose=False)])
            wrong += [] if outcome.error is None and same(outcome.state, never) else [name]
        return wrong

    exits = launch(job, timeout=120)
    assert [(each.error, each.value) for each in exits] == [(None, [])] * 2
    assert "could not measure a step" in exits[victims[0]].output
    for name in MEASURING:
        found = [(each.kind, each.step, each.action, 1 in each.ranks) for each in alarms(tmp_path / name)]
        assert found == [("nonfinite", 3, "skip", True)], name


@pytest.mark.parametrize("name", JUDGING)
@pytest.mark.parametrize("victims", [[0, 1], [1]])
def test_a_failure_in_judging_stops_only_a_bad_update(tmp_path, name, victims):
    def job(rank):
        del os.environ[STRICT]
        with broken(name) if rank in victims else nullcontext():
            return fit(tmp_path, Net(), batches(rank)), fit(tmp_path, Net(), spoiled(rank, 1), [NanWatch("skip")])

    for each in launch(job, timeout=40):
        healthy, failed = each.value
        assert (healthy.error, healthy.steps) == (None, 6)
        assert finite(failed.state) and failed.error.kind == "nonfinite"


@pytest.mark.parametrize(
    ("name", "warning", "is_guarded"),
    [
        ("capture.step_watcher.Buffers", "This run is not guarded, and nothing is checked.", False),
        ("checks.nonfinite.guard.UpdateJudge", "This run is not guarded against NaN and Inf.", False),
        ("checks.device.reduction_audit.signs", "could not set up DeviceCheck", True),
    ],
)
def test_a_part_that_cannot_be_set_up_on_one_rank_is_named_and_left_out_on_all(tmp_path, name, warning, is_guarded):
    def job(rank):
        del os.environ[STRICT]
        with broken(name) if rank == 1 else nullcontext():
            return fit(tmp_path, Net(), spoiled(rank, 1), [NanWatch("skip")])

    exits = launch(job, timeout=30)
    assert all((each.value.steps, finite(each.value.state)) == (6, is_guarded) for each in exits), exits
    assert exits[1].output.count(warning) == 1
