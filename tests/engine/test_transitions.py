"""The engine and the gate in one process: each decision, and each change of a step's status."""

from contextlib import nullcontext, suppress
from dataclasses import replace

import pytest
import torch

from lightning_nanwatch import NanWatchError
from lightning_nanwatch.capture.loop import BatchPlace
from lightning_nanwatch.capture.step import Status
from lightning_nanwatch.capture.update import SKIP
from lightning_nanwatch.capture.view import Phase
from lightning_nanwatch.engine.engine import Engine
from lightning_nanwatch.records.finding import Harm
from tests.engine.fake_loop import AUTOMATIC, MANUAL, OwnSGD, running
from tests.support.models import NAN, finite, same

in_each_style = pytest.mark.parametrize("style", [AUTOMATIC, MANUAL], ids=["automatic", "manual"])
with_each_optimizer = pytest.mark.parametrize("optimizer", [torch.optim.SGD, OwnSGD])


@in_each_style
def test_a_healthy_step_stays_open_until_its_update(tmp_path, style):
    with running(tmp_path, style) as loop:
        loop.batch(steps=False)
        assert loop.status is Status.OPEN
        loop.batch()
        assert (loop.status, loop.applied, loop.incidents()) == (Status.UPDATED, [True], [])


def test_the_phase_follows_the_step(tmp_path):
    with running(tmp_path) as loop:
        view = loop.session.recorder.view
        seen = []
        loop.model.body.register_forward_hook(lambda *_: seen.append(view.phase))
        loop.model.body[0].bias.register_hook(lambda _: seen.append(view.phase))
        loop.batch(then=lambda: seen.append(view.phase))
        assert [*seen, view.phase] == [Phase.FORWARD, Phase.BACKWARD, Phase.BATCH, Phase.IDLE]


@in_each_style
@with_each_optimizer
@pytest.mark.parametrize("fault", ["input", "gradient"])
def test_a_skip_leaves_the_state_as_it_was(tmp_path, style, optimizer, fault):
    with running(tmp_path, style, optimizer, on_nonfinite="skip") as loop:
        loop.batch()
        before = loop.state()
        loop.batch(fault)
        assert loop.status is Status.DROPPED and same(before, loop.state())
        loop.batch()
        assert (loop.applied, loop.incidents()) == ([True, True], [("nonfinite", "skip")])


@in_each_style
@with_each_optimizer
def test_a_stop_leaves_the_state_as_it_was_and_no_gradients(tmp_path, style, optimizer):
    with pytest.raises(NanWatchError), running(tmp_path, style, optimizer) as loop:
        before = loop.state()
        loop.batch("input")
    assert same(before, loop.state()) and loop.incidents() == [("nonfinite", "raise")]
    assert all(each.grad is None for each in loop.model.parameters())


@in_each_style
def test_a_warning_lets_the_update_through(tmp_path, style):
    with running(tmp_path, style, on_nonfinite="warn") as loop:
        loop.batch("gradient")
        assert (loop.applied, loop.incidents()) == ([False], [("nonfinite", "warn")])


@in_each_style
def test_a_nan_loss_with_finite_gradients_is_applied(tmp_path, style):
    with running(tmp_path, style) as loop:
        loop.batch("loss")
        assert (loop.applied, loop.incidents()) == ([True], [("nonfinite", "warn")])


@in_each_style
def test_gradients_that_turn_bad_after_a_clean_table_are_refused(tmp_path, style):
    with running(tmp_path, style, on_nonfinite="skip") as loop:
        loop.batch(then=loop.spoil_gradient)
        assert (loop.applied, loop.incidents()) == ([], [("nonfinite", "skip")])


@in_each_style
def test_gradients_that_the_user_cleans_are_no_incident(tmp_path, style):
    with running(tmp_path, style) as loop:
        loop.batch("gradient", then=loop.clean_gradients)
        assert (loop.applied, loop.incidents()) == ([True], [])


@in_each_style
def test_one_bad_batch_drops_its_whole_window(tmp_path, style):
    with running(tmp_path, style, on_nonfinite="skip") as loop:
        before = loop.state()
        loop.batch("input", steps=False)
        loop.batch()
        assert same(before, loop.state()) and loop.incidents() == [("nonfinite", "skip")]


def test_a_step_that_a_table_has_dropped_is_doomed_until_its_update_comes(tmp_path):
    with running(tmp_path, MANUAL, on_spike="skip") as loop:
        loop.harms.append(Harm.UPDATE)
        loop.batch(steps=False)
        assert loop.status is Status.DOOMED
        loop.batch()
        assert (loop.status, loop.applied, loop.incidents()) == (Status.DROPPED, [], [("loss_spike", "skip")])


@in_each_style
def test_no_other_check_judges_a_failed_step(tmp_path, style):
    with running(tmp_path, style, on_nonfinite="skip") as loop:
        for fault in (None, "input", None):
            loop.batch(fault)
        assert loop.tables == 2


@in_each_style
def test_broken_weights_are_rolled_back(tmp_path, style):
    with running(tmp_path, style, on_nonfinite="rollback") as loop:
        start = loop.state()
        loop.batch()
        loop.break_weights()
        loop.batch()
        assert same(start, loop.state()) and loop.incidents() == [("nonfinite", "rollback")]


def test_broken_weights_stop_a_run_that_can_only_skip(tmp_path):
    with pytest.raises(NanWatchError), running(tmp_path, on_nonfinite="skip") as loop:
        loop.break_weights()
        loop.session.end_epoch()
    assert loop.incidents() == [("nonfinite", "raise")]


@pytest.mark.parametrize(("policy", "last"), [("skip", "raise"), ("rollback", "rollback")])
def test_one_skip_too_many(tmp_path, policy, last):
    with suppress(NanWatchError), running(tmp_path, on_nonfinite=policy, max_consecutive_skips=1) as loop:
        loop.batch("input")
        loop.batch("input")
    assert loop.incidents() == [("nonfinite", "skip"), ("nonfinite", last)]


def test_a_bad_side_update_is_left_out_by_itself(tmp_path):
    with running(tmp_path, on_nonfinite="skip") as loop:
        loop.batch()
        loop.train_probe(NAN)
        assert (loop.status, loop.applied, loop.incidents()) == (Status.UPDATED, [True], [("nonfinite", "skip")])
        loop.train_probe()
        assert loop.applied == [True, True]


@pytest.mark.parametrize(("second", "status"), [(None, Status.UPDATED), ("input", Status.DROPPED)])
def test_a_closure_may_evaluate_the_batch_again_and_is_then_past_skipping(tmp_path, second, status):
    def step(optimizer):
        for fault in (None, second):
            batch = torch.full((4, 3), NAN) if fault else torch.randn(4, 3)
            loop.backward(loop.session.recorder.forward(BatchPlace(0), loop.loss, batch, None))
            loop.session.gate.clip_gradients(optimizer, lambda: None)
            assert loop.status is Status.UPDATING

    with running(tmp_path, on_nonfinite="skip") as loop:
        with pytest.raises(NanWatchError, match="NaN") if second else nullcontext():
            loop.session.gate.optimizer_step(step, loop.optimizer)
        assert (loop.status, len(loop.session.recorder.view.step.micro_batches)) == (status, 1)


@pytest.mark.parametrize("scaler_checks", [True, False])
def test_an_overflow_is_left_to_the_scaler_only_if_that_checks_the_update(tmp_path, scaler_checks):
    with running(tmp_path, replace(AUTOMATIC, loss_scale=lambda: 8.0), on_nonfinite="skip") as loop:
        loop.backward(loop.session.recorder.forward(BatchPlace(0), loop.loss, torch.randn(4, 3), "gradient"))
        if scaler_checks:
            assert loop.session.gate.ask(loop.optimizer)
        else:
            loop.optimizer.step()
        assert (loop.session.context.tally.overflows, len(loop.incidents())) == (scaler_checks, not scaler_checks)
        assert finite(loop.state())


@with_each_optimizer
def test_the_gate_acts_on_the_decision_alone(tmp_path, monkeypatch, optimizer):
    monkeypatch.setattr(Engine, "decide", lambda *_: SKIP)
    with running(tmp_path, optimizer_class=optimizer) as loop:
        loop.batch()
        assert (loop.status, loop.applied) == (Status.DROPPED, [])
