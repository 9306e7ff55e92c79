"""The policy's answer for each action that the user can ask for, and each kind of harm."""

from types import SimpleNamespace

import pytest
import torch

from lightning_nanwatch import Incident
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.update import Action, Update
from lightning_nanwatch.engine.policy import Policy, Response
from lightning_nanwatch.records.finding import Finding, Harm
from lightning_nanwatch.records.options import Options

ONE_RANK = SimpleNamespace(first=lambda label, look: look())


def decide(wanted, harm=Harm.UPDATE, update=None, refusal=None, cause="data", obstacle=None, **options):
    policy = Policy(Options(**options), ONE_RANK, SimpleNamespace(refusal=lambda: refusal))
    finding = Finding(Incident("nonfinite", cause=cause), harm=harm, obstacle=obstacle)
    return policy.decide(Response("on_nonfinite", Action(wanted), 10, 0.25), finding, update or Update(Step(0, 0)))


@pytest.mark.parametrize(
    ("wanted", "for_update", "for_state"),
    [
        ("warn", "warn", "warn"),
        ("raise", "raise", "raise"),
        ("skip", "skip", "raise"),
        ("rollback", "skip", "rollback"),
    ],
)
def test_each_harm(wanted, for_update, for_state):
    actions = [decide(wanted, harm).action.value for harm in (Harm.NONE, Harm.UPDATE, Harm.STATE)]
    assert actions == ["warn", for_update, for_state]


@pytest.mark.parametrize(("wanted", "action"), [("skip", Action.STOP), ("rollback", Action.ROLL_BACK)])
@pytest.mark.parametrize("reason", [{"obstacle": "it cannot be"}, {"update": Update(Step(0, 0, moved_midway=True))}])
def test_a_skip_that_would_not_be_exact_is_not_made(wanted, action, reason):
    assert decide(wanted, **reason).action is action


def test_a_run_that_has_used_up_its_rollbacks_goes_back_and_stops():
    decision = decide("rollback", Harm.STATE, refusal="too many")
    assert (decision.action, decision.limit, decision.restores_snapshot) == (Action.STOP, "too many", True)


@pytest.mark.parametrize("cause", ["device", "link"])
def test_faulty_hardware_stops_a_run_that_may_roll_back(cause):
    assert decide("rollback", cause=cause).action is Action.STOP


def test_a_side_update_never_rolls_the_model_back():
    side = Update(Step(0, 0), torch.optim.SGD([torch.zeros(1)]), is_side=True)
    assert decide("rollback", update=side, obstacle="it cannot be").action is Action.STOP


@pytest.mark.parametrize("wanted", ["warn", "skip", "rollback"])
def test_a_fatal_kind_stops_the_run_even_without_harm(wanted):
    assert decide(wanted, Harm.NONE, fatal=["nonfinite"]).action is Action.STOP


def test_a_silenced_kind_stops_nothing_and_is_still_skipped():
    assert decide("raise", silence=["nonfinite"]).action is Action.SKIP
