"""Non-finite values on real ranks: who is named, and what is left of the state."""

import inspect
import json

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_nanwatch import FiniteGuard, NanWatch
from lightning_nanwatch.checks.nonfinite import steps
from tests.support.faults import kink
from tests.support.models import (
    INF,
    NAN,
    Net,
    alarms,
    batches,
    finite,
    fit,
    hooks,
    loader,
    make_trainer,
    same,
    spoiled,
    the_alarm,
)
from tests.support.ranks import launch, run_ranks
from tests.support.setups import scaler


@pytest.mark.parametrize(
    ("world", "guilty", "value"), [(1, 0, NAN), (2, 0, INF), (2, 1, NAN), (3, 0, NAN), (3, 1, -INF), (3, 2, NAN)]
)
def test_raise_names_the_rank_and_keeps_the_state(tmp_path, world, guilty, value):
    def job(rank):
        before = fit(tmp_path / "clean", Net(), batches(rank)[:3], [])
        return before, fit(tmp_path, Net(), spoiled(rank, guilty, value=value))

    results = run_ranks(job, world)
    incident = the_alarm(tmp_path)
    assert (incident.kind, incident.severity, incident.action) == ("nonfinite", "error", "raise")
    assert (incident.ranks, incident.step, incident.batch_idx, incident.stage) == ([guilty], 3, 3, "train")
    assert (incident.origin, incident.path, incident.devices[0]["device"]) == ("input", "batch[0]", "cpu")
    for before, stopped in results:
        assert stopped.error.ranks == [guilty]
        assert same(before.state, stopped.state)


def test_every_rank_exits_non_zero_and_rank_0_prints_once(tmp_path):
    def job(rank):
        make_trainer(tmp_path, use_distributed_sampler=False).fit(Net(), loader(spoiled(rank, 1)))

    exits = launch(job)
    assert all(each.code == 1 and "NanWatchError: NaN loss on rank 1 at step 3" in each.error for each in exits)
    assert [each.output.count("Training stopped.") for each in exits] == [1, 0]
    line = (tmp_path / "nanwatch" / "incidents.jsonl").read_text()
    assert json.loads(line, parse_constant=pytest.fail)["schema"] == 1


@pytest.mark.parametrize(("world", "accumulate", "index"), [(1, 1, 3), (2, 1, 0), (3, 1, 3), (2, 3, 3), (3, 3, 4)])
def test_skip_equals_a_run_that_never_saw_the_batches(tmp_path, world, accumulate, index):
    start = index - index % accumulate

    def job(rank):
        own, options = spoiled(rank, world - 1, index, count=9), {"accumulate_grad_batches": accumulate}
        never = fit(tmp_path / "clean", Net(), own[:start] + own[start + accumulate :], [], **options)
        return same(never.state, fit(tmp_path, Net(), own, [NanWatch("skip")], **options).state)

    assert all(run_ranks(job, world))
    incident = the_alarm(tmp_path)
    assert (incident.ranks, incident.action) == ([world - 1], "skip")
    assert (incident.step, incident.batch_idx) == (index // accumulate, index)


@pytest.mark.parametrize(("at", "accumulate"), [(0, 1), (3, 1), (2, 2)])
def test_a_nan_gradient_under_a_finite_loss_is_seen_before_the_average(tmp_path, at, accumulate):
    def job(rank):
        fit(tmp_path, Net(kink(1, [at])), batches(rank), [FiniteGuard()], accumulate_grad_batches=accumulate)

    incident = the_alarm(tmp_path, job, 3)
    assert (incident.ranks, incident.origin, incident.batch_idx) == ([1], "backward", at)
    assert "body.0.weight" in incident.message


def test_two_guilty_ranks_are_one_incident(tmp_path):
    incident = the_alarm(tmp_path, lambda rank: fit(tmp_path, Net(kink(0, [3])), spoiled(rank, 2)), 3)
    assert incident.ranks == [0, 2]


@pytest.mark.parametrize("guilty", [0, 1])
def test_one_huge_value_that_only_reaches_batchnorm_statistics(tmp_path, guilty):
    results = run_ranks(lambda rank: fit(tmp_path, Net(), spoiled(rank, guilty, value=1e22), [NanWatch("skip")]))
    incident = the_alarm(tmp_path)
    assert (incident.ranks, incident.step, incident.module) == ([guilty], 3, "body.1")
    assert "body.1.running_var" in incident.message
    assert all(finite(each.state) for each in results)


@pytest.mark.parametrize("where", ["last gradient", "backward", "on_after_backward"])
def test_a_buffer_damaged_late_in_the_step_is_caught_in_that_step(tmp_path, where):
    def job(rank):
        def damage(*_):
            if (rank, model.global_step) == (1, 3):
                model.body[1].running_mean[0] = NAN

        class OwnBackward(Net):
            def backward(self, loss):
                loss.backward()
                damage()

        model = OwnBackward() if where == "backward" else Net()
        if where == "last gradient":
            model.body[0].weight.register_post_accumulate_grad_hook(damage)
        theirs = [hooks(on_after_backward=damage)] if where == "on_after_backward" else []
        return fit(tmp_path, model, batches(rank), [NanWatch("skip", diagnose=False), *theirs]).state

    assert all(map(finite, run_ranks(job)))
    incident = the_alarm(tmp_path)
    assert (incident.ranks, incident.step, incident.origin) == ([1], 3, "buffer")


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_synced_statistics_do_not_spread_the_blame(tmp_path, fault):
    def job(rank):
        model, data = (Net(), spoiled(rank, 1)) if fault == "forward" else (Net(kink(1, [3])), batches(rank))
        return fit(tmp_path, model, data, [NanWatch("skip", sync_batchnorm=True)])

    assert all(finite(each.state) for each in run_ranks(job, 3))
    assert the_alarm(tmp_path).ranks == [1]


def test_a_gather_does_not_spread_the_blame(tmp_path):
    def loss(self, batch, batch_idx):
        logits = self(batch[0]) * (NAN if (self.global_rank, batch_idx) == (2, 3) else 1)
        return F.cross_entropy(logits, batch[1]) + self.all_gather(logits, sync_grads=True).square().mean()

    assert the_alarm(tmp_path, lambda rank: fit(tmp_path, Net(loss), batches(rank)), 3).ranks == [2]


@pytest.mark.parametrize(
    ("at", "limit", "stops_at"), [(range(2, 40), "max_consecutive_skips", 12), (range(0, 60, 2), "max_skip_share", 50)]
)
def test_too_many_skips_stop_the_run(tmp_path, at, limit, stops_at):
    for outcome in run_ranks(lambda rank: fit(tmp_path, Net(kink(0, at)), batches(rank, 60), [NanWatch("skip")])):
        assert outcome.error.step == stops_at
        assert limit in outcome.error.message
        assert finite(outcome.state)


def test_warn_only_reports_and_counts(tmp_path):
    for outcome in run_ranks(lambda rank: fit(tmp_path, Net(), spoiled(rank, 1), [NanWatch("warn")])):
        assert (outcome.error, outcome.steps, finite(outcome.state)) == (None, 6, False)
    incident = the_alarm(tmp_path)
    assert (incident.ranks, incident.action, incident.severity, incident.count) == ([1], "warn", "error", 3)


def test_a_nan_loss_with_finite_gradients_is_a_warning(tmp_path):
    def job(rank):
        own = batches(rank)
        for index in [2, 4] if rank == 1 else []:
            own[index][1][:] = -100
        return same(fit(tmp_path / "bare", Net(), own, []).state, fit(tmp_path, Net(), own).state)

    assert all(run_ranks(job))
    incident = the_alarm(tmp_path)
    assert (incident.severity, incident.ranks, incident.step, incident.count) == ("warning", [1], 2, 2)


def test_gradients_that_the_module_cleans_itself_do_not_stop_the_run(tmp_path):
    class Cleaning(Net):
        def on_before_optimizer_step(self, optimizer):
            for parameter in self.parameters():
                parameter.grad.nan_to_num_(0, 0, 0)

    assert all(each.steps == 6 for each in run_ranks(lambda rank: fit(tmp_path, Cleaning(kink(1, [3])), batches(rank))))
    assert not alarms(tmp_path)


def test_a_collapsing_scale_warns_and_then_stops(tmp_path):
    results = run_ranks(lambda rank: fit(tmp_path, Net(kink(1, range(99))), batches(rank, 30), plugins=scaler(64.0)))
    assert [(each.severity, each.ranks, each.step) for each in alarms(tmp_path)] == [
        ("warning", [1], 7),
        ("error", [1], 17),
    ]
    assert all("loss scale" in each.error.summary for each in results)


@pytest.mark.parametrize("fused", [False, True])
def test_skip_under_a_scaler_restores_buffers(tmp_path, fused):
    def job(rank):
        def model():
            return Net(optimizer=lambda p: torch.optim.AdamW(p, 1e-2, fused=fused))

        own = spoiled(rank, 1, value=1e6)  # finite, but not in float16
        never = fit(tmp_path / "clean", model(), own[:3] + own[4:], [], plugins=scaler())
        return same(never.state, fit(tmp_path, model(), own, [NanWatch("skip")], plugins=scaler()).state)

    assert all(run_ranks(job))
    assert (the_alarm(tmp_path).ranks, the_alarm(tmp_path).step) == ([1], 3)


class Breaking(torch.optim.SGD):
    """Its fourth update breaks a weight that no loss depends on."""

    calls = 0

    def step(self, closure=None):
        loss = super().step(closure)
        self.calls += 1
        if self.calls == 4:
            self.param_groups[0]["params"][-1].data[9] = NAN
        return loss


def with_unused_row():
    model = Net(lambda self, b, _: self.loss(b) + self.table(b[1]).mean(), lambda p: Breaking(p, 0.1))
    model.table = nn.Embedding(10, 2)
    return model


@pytest.mark.parametrize("count", [4, 6])
def test_weights_broken_by_an_update_are_caught_by_the_next_step_or_the_end(tmp_path, count):
    results = run_ranks(lambda rank: fit(tmp_path, with_unused_row(), batches(rank, count), [NanWatch("skip")]))
    assert all(each.steps == 4 for each in results)
    incident = the_alarm(tmp_path)
    assert (incident.origin, incident.cause, incident.path, incident.step) == ("optimizer",) * 2 + ("table.weight", 3)


@pytest.mark.parametrize(
    ("action", "options"),
    [("raise", {"save_on_exception": True}), ("skip", {"save_weights_only": True}), ("warn", {"save_last": True})],
)
def test_the_last_good_checkpoint_survives(tmp_path, action, options):
    options = {name: value for name, value in options.items() if name in inspect.signature(ModelCheckpoint).parameters}

    def job(rank):
        saver = ModelCheckpoint(tmp_path / "saved", "{step}", every_n_train_steps=1, **options)
        fit(tmp_path, with_unused_row(), batches(rank), [saver, NanWatch(action)], enable_checkpointing=True)

    run_ranks(job)
    good = {path.name for path in (tmp_path / "saved").iterdir() if finite(torch.load(path)["state_dict"])}
    assert good == ({"step=3.ckpt", "last.ckpt"} if action == "warn" else {"step=3.ckpt"})
    assert action == "warn" or len(list((tmp_path / "saved").iterdir())) == 1


def test_a_checkpoint_inside_an_accumulation_window_holds_no_damaged_buffer(tmp_path):
    def save(trainer, module, outputs, batch, batch_idx):
        if batch_idx == 3:
            trainer.save_checkpoint(tmp_path / "midway.ckpt")

    def job(rank):
        callbacks = [NanWatch("skip"), hooks(on_train_batch_end=save)]
        return fit(tmp_path, Net(), spoiled(rank, 0), callbacks, accumulate_grad_batches=3)

    assert all(each.error is None and finite(each.state) for each in run_ranks(job))
    assert finite(torch.load(tmp_path / "midway.ckpt")["state_dict"])
    assert (the_alarm(tmp_path).ranks, the_alarm(tmp_path).action) == ([0], "skip")


@pytest.mark.parametrize("victims", [[0], [1], [0, 1, 2]])
def test_a_damaged_exchange_stops_every_rank_as_a_link_fault(tmp_path, victims):
    def job(rank):
        model, all_reduce = Net(), torch.distributed.all_reduce

        def faulty(tensor, *args, **kwargs):
            all_reduce(tensor, *args, **kwargs)
            if rank in victims and model.global_step == 2:
                tensor.zero_()

        torch.distributed.all_reduce = faulty
        return fit(tmp_path, model, batches(rank)).error

    assert all((each.kind, each.ranks, each.step) == ("link_fault", victims, 2) for each in run_ranks(job, 3))
    assert the_alarm(tmp_path).cause == "link"


def test_the_step_is_refused_even_if_it_cannot_be_examined(tmp_path):
    def job(rank):
        def out_of_memory(*_):
            raise OSError("out of memory")

        model = Net()
        if rank == 1:
            steps.examine_step = out_of_memory
        return fit(tmp_path, model, spoiled(rank, 1))

    assert all((each.error.ranks, each.steps, finite(each.state)) == ([1], 3, True) for each in run_ranks(job))


def test_a_buffer_that_is_an_expanded_view_is_restored(tmp_path):
    def job(rank):
        model = Net()
        model.register_buffer("expanded", torch.ones(1, 4).expand(3, 4))
        return fit(tmp_path, model, spoiled(rank, 0))

    (stopped,) = run_ranks(job, 1)
    assert (stopped.error.step, finite(stopped.state)) == (3, True)


def test_an_overflow_in_adams_state_is_a_warning(tmp_path):
    def job(rank):
        model = Net(lambda self, b, index: self.loss(b) + self.head.bias.sum() * (1e23 if index == 3 else 0))
        return fit(tmp_path, model, batches(rank), [FiniteGuard()], max_epochs=2).steps

    assert run_ranks(job) == [12, 12]
    incident = the_alarm(tmp_path)
    assert (incident.severity, incident.cause) == ("warning", "optimizer")
    assert "exp_avg_sq of head.bias" in incident.message
