"""Going back to a snapshot, and resuming a run that was stopped."""

import json

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy

from lightning_nanwatch import NanWatch
from tests.support.faults import corrupt
from tests.support.models import NAN, Net, alarms, batches, finite, fit, hooks, same, spoiled, the_alarm
from tests.support.ranks import ROOT, run_ranks
from tests.support.setups import Kinked, Sharded, lbfgs, loss_scaler


def tamper(at, rank=1):
    def hook(trainer, module, outputs, batch, batch_idx):
        if batch_idx in at and trainer.global_rank == rank:
            weight = module.head.weight.data
            (weight.to_local() if hasattr(weight, "to_local") else weight)[0, 0] = NAN

    return hooks(on_train_batch_end=hook)


def rolling(**options):
    return NanWatch("rollback", snapshot_every_n_steps=4, **options)


@pytest.mark.parametrize(
    "setup",
    [
        lambda: (Net(), {}),
        lambda: (Net(), {"plugins": [loss_scaler()]}),
        lambda: (Sharded(), {"strategy": ModelParallelStrategy(2, 1)}),
    ],
)
def test_damaged_weights_go_back_to_the_snapshot_and_on_with_fresh_data(tmp_path, setup):
    def job(rank):
        own = batches(rank, 12)
        (model, options), (twin, twin_options) = setup(), setup()
        rolled = fit(tmp_path, model, own, [rolling(), tamper([6])], **options)
        return rolled.steps, same(
            rolled.state, fit(tmp_path / "never", twin, own[:4] + own[8:], [], **twin_options).state
        )

    assert run_ranks(job) == [(12, True)] * 2
    incident = the_alarm(tmp_path)
    assert (incident.action, incident.ranks, incident.step) == ("rollback", [1], 7)
    assert "as before step 4" in incident.message


def test_a_skip_is_enough_for_a_bad_batch_and_a_healthy_run_is_unchanged(tmp_path):
    def job(rank):
        own = spoiled(rank, 1, count=10)
        return same(fit(tmp_path, Net(), own, [rolling()]).state, fit(tmp_path, Net(), own[:3] + own[4:], []).state)

    assert all(run_ranks(job))
    assert the_alarm(tmp_path).action == "skip"


def test_damage_at_the_end_of_an_epoch_is_undone_before_the_checkpoint(tmp_path):
    run_ranks(lambda rank: fit(tmp_path, Net(), batches(rank), [rolling(), tamper([5], 0)], enable_checkpointing=True))
    (saved,) = tmp_path.rglob("*.ckpt")
    assert finite(torch.load(saved)["state_dict"])
    assert the_alarm(tmp_path).action == "rollback"


@pytest.mark.parametrize(("policy", "action"), [("skip", "raise"), ("rollback", "rollback")])
def test_only_a_rollback_can_undo_lbfgs(tmp_path, policy, action):
    def job(rank):
        calls = []
        model = corrupt(lbfgs(), "head", 1, lambda m: m.global_step == 5 and not calls.append(1) and len(calls) == 2)
        watched = fit(tmp_path, model, batches(rank, 8), [NanWatch(policy, snapshot_every_n_steps=4)])
        return same(watched.state, fit(tmp_path, lbfgs(), batches(rank, 8)[:4] + batches(rank, 8)[6:], []).state)

    assert run_ranks(job) == [action == "rollback"] * 2
    assert (the_alarm(tmp_path).action, the_alarm(tmp_path).ranks) == (action, [1])


def test_a_spike_can_roll_back(tmp_path):
    def blow_up(trainer, module, outputs, batch, batch_idx):
        module.head.weight.data.mul_(1000 if batch_idx == 25 else 1)

    def job(rank):
        watch = NanWatch(on_spike="rollback", snapshot_every_n_steps=10)
        return fit(tmp_path, Net(), batches(rank, 32), [watch, hooks(on_train_batch_end=blow_up)]).state

    assert all(each["head.weight"].abs().max() < 2 for each in run_ranks(job))
    assert (the_alarm(tmp_path).kind, the_alarm(tmp_path).action) == ("loss_spike", "rollback")


def test_retries_are_bounded(tmp_path):
    results = run_ranks(
        lambda rank: fit(tmp_path, Net(), batches(rank, 20), [rolling(max_rollbacks=2), tamper(range(5, 20))])
    )
    assert [each.action for each in alarms(tmp_path)] == ["rollback", "rollback", "raise"]
    assert all(finite(each.state) and each.error.checkpoint for each in results)


def test_a_faulty_device_stops_the_run(tmp_path):
    def job(rank):
        fit(tmp_path, corrupt(Net(), "head", 1, lambda m: m.global_step >= 2), batches(rank), [rolling()])

    incident = the_alarm(tmp_path, job)
    assert (incident.cause, incident.action, incident.step) == ("device", "raise", 2)


def test_a_stop_leaves_a_checkpoint_that_resumes_with_or_without_the_pack(tmp_path):
    def job(rank):
        own = spoiled(rank, 1, count=8)
        own[4][0][0, 0] = NAN
        stopped = fit(tmp_path, Kinked(), own, [NanWatch("skip", max_consecutive_skips=1)])
        path = tmp_path / "nanwatch" / stopped.error.checkpoint
        assert str(path) in stopped.error.message
        assert torch.load(path, weights_only=True)["callbacks"]["NanWatch"]["skips"] == 1
        without = fit(tmp_path / "a", Kinked(), batches(rank, 8), [], ckpt_path=path, enable_checkpointing=True)
        resumed = fit(tmp_path / "b", Kinked(), batches(rank, 8), [watch := NanWatch()], ckpt_path=path)
        assert (resumed.steps, watch.state_dict()["skips"]) == (8, 1)
        assert same(without.state, resumed.state)
        (plain,) = (tmp_path / "a").rglob("*.ckpt")
        assert fit(tmp_path / "c", Kinked(), batches(rank, 8), ckpt_path=plain, max_epochs=2).steps == 16

    run_ranks(job)
    assert len(alarms(tmp_path)) == 2


def test_callback_state_of_version_1_still_opens():
    stored = json.loads((ROOT / "tests" / "fixtures" / "format_1" / "callback_state.json").read_text())
    watch = NanWatch()
    watch.load_state_dict(stored)
    assert watch.state_dict() == stored | {"version": 2, "histories": {}}


def test_callback_state_of_version_2_opens_and_its_history_finds_a_spike(tmp_path):
    watch = NanWatch(on_spike="raise")
    watch.load_state_dict(json.loads((ROOT / "tests" / "fixtures" / "format_4" / "callback_state.json").read_text()))
    outcome = fit(tmp_path, Net(lambda self, batch, _: self.loss(batch) * 100), batches(0), [watch])
    assert (outcome.error.kind, outcome.steps) == ("loss_spike", 0)
