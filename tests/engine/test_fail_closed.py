"""When the pack's own measuring or judging fails, a healthy run goes on and a bad update is still refused."""

import os
from contextlib import contextmanager
from unittest import mock

import pytest

from lightning_nanwatch import NanWatch
from lightning_nanwatch.records.internal_errors import STRICT
from tests.end_to_end.corpus.optimizers import stepping_when
from tests.support.marks import slow
from tests.support.models import Net, alarms, batches, finite, fit, same, spoiled
from tests.support.ranks import launch

#: Each is made to raise. The run may be stopped in place of a skip only where judging itself fails.
MEASURING = [
    "capture.gradient_tap.GradientTap._read",
    "capture.recorder.Recorder.gradient_norm",
    "capture.recorder.loss_of",
    "capture.buffers.Buffers.measure",
    "capture.weights.Weights.measure",
    "comm.exchange.Exchange._write",
    "utils.tensors.fused_norms",
    "checks.nonfinite.steps.examine_step",
    "checks.divergence.spikes.SpikeWarnings.judge",
]
ON_RANK_0 = ["checks.nonfinite.steps.judge_step"]  # Rank 0 judges what the others have examined.
JUDGING = ["checks.nonfinite.steps.StepJudge.judge", "checks.nonfinite.guard.is_clean"]


@contextmanager
def broken(name, is_victim):
    """Make this function raise, and fail unless the run has come to it."""
    if not is_victim:
        yield
        return
    with mock.patch(f"lightning_nanwatch.{name}", side_effect=ArithmeticError("out of order")) as function:
        yield
    assert function.called, f"{name} was never reached"


def model_for(manual):
    return stepping_when(lambda *_: True) if manual else Net()


@pytest.mark.parametrize(("victims", "manual"), [([0, 1], False), *slow(([1], False), ([0], False)), ([0, 1], True)])
@pytest.mark.slow
def test_a_failure_in_measuring_changes_no_decision(tmp_path, victims, manual):
    names = [*MEASURING, "checks.nonfinite.diagnosis.Diagnosis.explain", *ON_RANK_0 * (0 in victims)]

    def job(rank):
        del os.environ[STRICT]
        data = spoiled(rank, 1)
        never = fit(tmp_path, model_for(manual), data[:3] + data[4:], []).state
        for name in names:
            with broken(name, rank == 0 if name in ON_RANK_0 else rank in victims):
                outcome = fit(tmp_path / name, model_for(manual), data, [NanWatch("skip", diagnose=False)])
            assert outcome.error is None and same(outcome.state, never), name

    exits = launch(job, timeout=120)
    assert [each.error for each in exits] == [None, None]
    assert "could not measure a step" in exits[victims[0]].output
    for name in names:
        found = [(each.kind, each.step, each.action, 1 in each.ranks) for each in alarms(tmp_path / name)]
        assert found == [("nonfinite", 3, "skip", True)], name


@pytest.mark.parametrize("name", JUDGING)
@pytest.mark.parametrize("victims", [[0, 1], [1]])
def test_a_failure_in_judging_stops_only_a_bad_update(tmp_path, name, victims):
    def job(rank):
        del os.environ[STRICT]
        with broken(name, rank in victims):
            return fit(tmp_path, Net(), batches(rank)), fit(tmp_path, Net(), spoiled(rank, 1), [NanWatch("skip")])

    for each in launch(job, timeout=40):
        healthy, failed = each.value
        assert (healthy.error, healthy.steps) == (None, 6)
        assert finite(failed.state) and failed.error.kind == "nonfinite"


@pytest.mark.parametrize(
    ("name", "warning", "is_guarded"),
    [
        ("capture.view.Buffers", "This run is not guarded, and nothing is checked.", False),
        ("checks.nonfinite.guard.StepJudge", "This run is not guarded against NaN and Inf.", False),
        ("checks.device.reduction_audit.signs", "could not set up ReductionAudit", True),
    ],
)
def test_a_part_that_cannot_be_set_up_on_one_rank_is_named_and_left_out_on_all(tmp_path, name, warning, is_guarded):
    def job(rank):
        del os.environ[STRICT]
        with broken(name, rank == 1):
            return fit(tmp_path, Net(), spoiled(rank, 1), [NanWatch("skip")])

    exits = launch(job, timeout=30)
    assert all((each.value.steps, finite(each.value.state)) == (6, is_guarded) for each in exits), exits
    assert exits[1].output.count(warning) == 1
