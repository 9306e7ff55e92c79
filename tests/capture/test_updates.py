"""No optimizer applies a non-finite update, however and whenever it is stepped."""

import pytest
import torch
from lightning.fabric import Fabric
from torch import nn

from lightning_nanwatch import NanWatch
from tests.end_to_end.corpus import optimizers as own
from tests.end_to_end.corpus.optimizers import Manual, update
from tests.end_to_end.corpus.state import Opaque
from tests.support.models import (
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
from tests.support.setups import sgd


class Plain(torch.optim.Optimizer):
    """It reads every ``.grad``, and decays the weights even when those are zero."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    def step(self, closure=None):
        loss = closure and closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(0.99).sub_(parameter.grad, alpha=0.05)
        return loss


def with_a_fresh_optimizer(kind):
    def step(self, batch, _):
        self.manual_backward(self.loss(batch))
        update(kind(self.parameters()))

    return Manual(step)


def replaced():
    def replace(trainer, module, batch, batch_idx):
        if batch_idx == 1:
            trainer.optimizers = [Plain(module.parameters())]

    return Net(), {"beside": [hooks(on_train_batch_start=replace)]}


WAYS = {
    "inner": lambda: (
        Manual(
            lambda s, b, _: (s.manual_backward(s.loss(b)), update(s.optimizers().inner))[1], optimizer=own.Sharpness
        ),
        {},
    ),
    "lookahead": lambda: (Net(optimizer=own.Lookahead), {}),
    "not torch's": lambda: (Net(optimizer=Plain), {}),
    "replaced": replaced,
    "made at each step": lambda: (with_a_fresh_optimizer(sgd), {}),
    "own plugin": lambda: (Net(), {"plugins": [own.OwnPrecision()]}),
    "own plugin, not torch's": lambda: (Net(optimizer=Plain), {"plugins": [own.OwnPrecision()]}),
    "own optimizer_step": lambda: (own.OwnStep(), {}),
}


def train(folder, way, data, watch):
    model, options = WAYS[way]()
    return fit(folder, model, data, [*options.pop("beside", []), *watch], **options)


@pytest.mark.parametrize("policy", ["skip", "raise"])
def test_each_way_of_stepping_is_guarded_exactly(tmp_path, policy):
    def job(rank):
        data = spoiled(rank, 1)
        clean = data[:3] + (data[4:] if policy == "skip" else [])
        pairs = {w: (train(tmp_path / w, w, data, [NanWatch(policy)]), train(tmp_path, w, clean, [])) for w in WAYS}
        return [way for way, (watched, never) in pairs.items() if not same(watched.state, never.state)]

    assert run_ranks(job) == [[], []]
    for way in WAYS:
        incident = the_alarm(tmp_path / way)
        assert (incident.ranks, incident.batch_idx, incident.action, incident.cause) == ([1], 3, policy, "data"), way


def test_a_sharpness_aware_step_ends_with_finite_weights(tmp_path):
    results = run_ranks(lambda rank: fit(tmp_path, own.sharpness_aware(), spoiled(rank, 1), [NanWatch("skip")]))
    assert all(finite(each.state) for each in results)
    assert (alarms(tmp_path)[0].ranks, alarms(tmp_path)[0].batch_idx) == ([1], 3)


def test_an_update_that_cannot_be_left_out_stops_the_run(tmp_path):
    results = run_ranks(lambda rank: fit(tmp_path, with_a_fresh_optimizer(Plain), spoiled(rank, 1), [NanWatch("skip")]))
    assert all(finite(each.state) and "not skipped" in each.error.message for each in results)


@pytest.mark.parametrize("policy", ["skip", "raise"])
@pytest.mark.parametrize("guilty", [0, 1])
@pytest.mark.slow
def test_ranks_that_step_at_different_times_each_refuse_the_update(tmp_path, policy, guilty):
    def job(rank):
        model = own.stepping_when(lambda rank, index: index % (rank + 1) == 0)
        return fit(tmp_path, model, spoiled(rank, guilty, count=8), [NanWatch(policy)])

    results = run_ranks(job, timeout=40)
    assert all(finite(each.state) and (each.error is None) == (policy == "skip") for each in results)
    assert {(*each.ranks, each.batch_idx, each.action) for each in alarms(tmp_path)} == {(guilty, 3, policy)}


@pytest.mark.parametrize("policy", ["skip", "raise"])
def test_the_optimizer_of_one_rank_is_checked_there(tmp_path, policy):
    results = run_ranks(lambda rank: fit(tmp_path, own.with_probe(1, 3), batches(rank), [NanWatch(policy)]), timeout=40)
    assert all(finite(each.state) and (each.error is None) == (policy == "skip") for each in results)
    incident = the_alarm(tmp_path)
    assert (incident.ranks, incident.batch_idx, incident.path) == ([1], 3, "probe.weight")


def test_a_gradient_spoiled_on_one_rank_after_the_average_cannot_be_skipped(tmp_path):
    def step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        self.head.bias.grad *= NAN if (self.global_rank, batch_idx) == (1, 3) else 1
        update(self.optimizers())

    results = run_ranks(lambda rank: fit(tmp_path, Manual(step), batches(rank), [NanWatch("skip")]), timeout=40)
    assert all(finite(each.state) and each.error.ranks == [1] for each in results)
    assert "would make their weights differ" in " ".join(the_alarm(tmp_path).message.split())


def test_weights_updated_by_hand_are_named_and_a_nan_stops_the_run(tmp_path):
    def step(self, batch, _):
        self.manual_backward(self.loss(batch))
        for parameter in self.parameters():
            parameter.data -= 0.05 * parameter.grad
        self.zero_grad()

    exits = launch(lambda rank: fit(tmp_path, Manual(step), spoiled(rank, 1, 6, count=8), [NanWatch("skip")]))
    assert all(finite(each.value.state) and each.value.error.batch_idx == 6 for each in exits)
    assert [each.output.count("no call of an optimizer's `step`") for each in exits] == [1, 0]


@pytest.mark.parametrize("trains", [False, True])
def test_an_unreadable_parameter_is_named_once_if_it_trains(tmp_path, trains):
    def job(rank):
        model = Net(optimizer=lambda parameters: sgd([each for each in parameters if type(each) is nn.Parameter]))
        model.packed = nn.Parameter(Opaque(torch.ones(4, dtype=torch.int8)), requires_grad=trains)
        trainer = make_trainer(tmp_path, [NanWatch("skip")])
        trainer.fit(model, loader(spoiled(0, 0)))

    (only,) = launch(job, 1)
    assert (only.error, only.output.count("packed cannot be read")) == (None, trains)
    assert the_alarm(tmp_path).action == "skip"


def test_fabric_is_told_that_it_is_not_guarded(tmp_path):
    def job(rank):
        fabric, model = Fabric(accelerator="cpu", callbacks=[NanWatch()]), nn.Linear(2, 2)
        model, optimizer = fabric.setup(model, sgd(model.parameters()))
        fabric.backward(model(torch.ones(2)).sum())
        optimizer.step()

    (only,) = launch(job, 1)
    assert (only.error, only.output.count("does not work under Fabric. Use lightning_nanwatch.guard")) == (None, 1)


def test_a_callback_that_is_added_too_late_says_so(tmp_path):
    late = lambda: hooks(on_fit_start=lambda trainer, _: trainer.callbacks.append(NanWatch()))  # noqa: E731
    (only,) = launch(lambda rank: fit(tmp_path, Net(), batches(0), [late()]).steps, 1)
    assert (only.value, only.output.count("does not guard or check this run")) == (6, 1)


def perturbs_first(self, batch, _):
    """The two passes of SAM."""
    self.manual_backward(self.loss(batch))
    shifts = [0.01 * each.grad for each in self.parameters()]
    torch._foreach_add_([each.data for each in self.parameters()], shifts)
    self.zero_grad()
    self.manual_backward(self.loss(batch))
    torch._foreach_sub_([each.data for each in self.parameters()], shifts)
    update(self.optimizers())


def by_hand_from_batch_2(self, batch, batch_idx):
    self.manual_backward(self.loss(batch))
    if batch_idx < 2:
        return update(self.optimizers())
    for each in self.parameters():
        each.data -= 0.05 * each.grad
    self.zero_grad()


class ReadsMainGrad(torch.optim.Optimizer):
    def step(self, closure=None):
        closure()
        for each in self.param_groups[0]["params"]:
            each.data -= 0.05 * vars(each).pop("main_grad")


def moves_its_gradients(self, batch, batch_idx):
    self.manual_backward(self.loss(batch))
    for each in self.parameters():
        each.main_grad, each.grad = getattr(each, "main_grad", 0) + each.grad, None
    if batch_idx % 2 == 0:
        self.optimizers().step()


@pytest.mark.parametrize("step", [perturbs_first, by_hand_from_batch_2, moves_its_gradients])
def test_an_update_that_cannot_be_held_back_is_undone_and_stops_the_run(tmp_path, step):
    def job(rank):
        optimizer = (lambda each: ReadsMainGrad(each, {})) if step is moves_its_gradients else None
        make = lambda: Manual(step, optimizer=optimizer, norm=nn.LayerNorm)  # noqa: E731
        data = spoiled(rank, 1)
        return fit(tmp_path, make(), data, [NanWatch("skip")]).state, fit(tmp_path, make(), data[:3], []).state

    assert all(same(*states) for states in run_ranks(job))
    incident = the_alarm(tmp_path)
    assert (incident.ranks, incident.batch_idx, incident.action, incident.cause) == ([1], 3, "raise", "data")
    assert "made and then undone" in incident.message
