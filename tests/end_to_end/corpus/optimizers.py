"""Programs that step their optimizers in their own way."""

import contextlib

import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import SGD, Adam, Optimizer

from tests.end_to_end.corpus.harness import program
from tests.support.models import NAN, Net, batches, hooks, spoiled
from tests.support.setups import TwoOptimizers, lbfgs, loss_scaler, sgd


class Manual(Net):
    """``step(self, batch, batch_idx)`` is its ``training_step``."""

    def __init__(self, step, **options):
        super().__init__(**options)
        self.automatic_optimization, self.custom_step = False, step

    def training_step(self, batch, batch_idx):
        return self.custom_step(self, batch, batch_idx)


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def stepping_when(is_due):
    def step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if is_due(self.global_rank, batch_idx):
            update(self.optimizers())

    return Manual(step)


@program
def ranks_step_at_different_intervals(job):
    return job.fit(stepping_when(lambda rank, index: index % (rank + 1) == 0), batches(job.rank), max_epochs=2)


@program(ranks=3)
def ranks_take_turns_to_step(job):
    return job.fit(stepping_when(lambda rank, index: index % 3 == rank), batches(job.rank, 9))


@program
def one_update_for_a_whole_epoch(job):
    model = stepping_when(lambda *_: False)
    closer = hooks(on_train_epoch_end=lambda trainer, _: update(trainer.optimizers[0]))
    return job.fit(model, batches(job.rank), callbacks=[closer], max_epochs=2)


def with_probe(owner, spoil_at=None):
    """One rank trains a probe of its own, which DDP knows nothing of."""

    def step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        update(self.optimizers())
        if self.global_rank == owner:
            if batch_idx == 0:
                self.probe = nn.Linear(6, 3)
                self.probe_optimizer = SGD(self.probe.parameters(), 0.1)
            (F.cross_entropy(self.probe(batch[0]), batch[1]) * (NAN if batch_idx == spoil_at else 1)).backward()
            update(self.probe_optimizer)

    return Manual(step)


@program
def rank_1_trains_a_probe_of_its_own(job):
    return job.fit(with_probe(1), batches(job.rank))


@program
def rank_0_has_a_second_optimizer_from_the_start(job):
    class Tuned(Manual):
        def configure_optimizers(self):
            self.extra = [torch.ones(1, requires_grad=True)]
            return [sgd(self.parameters()), *([Adam(self.extra, 1e-3)] if self.global_rank == 0 else [])]

    def step(self, batch, _):
        self.manual_backward(self.loss(batch) * self.extra[0].sum())
        for optimizer in self.optimizers() if self.global_rank == 0 else [self.optimizers()]:
            update(optimizer)

    return job.fit(Tuned(step), batches(job.rank), max_epochs=2)


@program
def two_optimizers_in_turn(job):
    return job.fit(TwoOptimizers(), batches(job.rank), strategy=DDPStrategy(find_unused_parameters=True))


@program
def accumulation_by_hand_under_no_sync(job):
    def step(self, batch, batch_idx):
        with self.trainer.model.no_sync() if batch_idx % 3 != 2 else contextlib.nullcontext():
            self.manual_backward(self.loss(batch) / 3)
        if batch_idx % 3 == 2:
            update(self.optimizers())

    return job.fit(Manual(step), batches(job.rank, 9))


@program
def local_steps_with_an_average_now_and_then(job):
    def step(self, batch, batch_idx):
        with self.trainer.model.no_sync():
            self.manual_backward(self.loss(batch))
        update(self.optimizers())
        for parameter in self.parameters() if batch_idx % 4 == 3 else ():
            torch.distributed.all_reduce(parameter.data.div_(2))

    return job.fit(Manual(step, norm=nn.Identity), batches(job.rank, 10))


@program
def several_updates_from_one_batch(job):
    def step(self, batch, _):
        for part in (slice(4), slice(4, 8)):
            self.manual_backward(self.loss([batch[0][part], batch[1][part]]))
            update(self.optimizers())

    return job.fit(Manual(step), batches(job.rank))


@program
def the_user_leaves_out_a_bad_step(job):
    def step(self, batch, _):
        self.manual_backward(self.loss(batch))
        if all(parameter.grad.isfinite().all() for parameter in self.parameters()):
            self.optimizers().step()
        self.zero_grad()

    return job.fit(Manual(step, norm=nn.Identity), spoiled(job.rank, 1))


@program
def the_user_cleans_bad_gradients(job):
    def step(self, batch, batch_idx):
        logits = self(batch[0])
        self.manual_backward(F.cross_entropy(logits, batch[1]) + (logits * (batch_idx != 3)).abs().sum().sqrt() / 99)
        for parameter in self.parameters():
            parameter.grad.nan_to_num_(0, 0, 0)
        update(self.optimizers())

    return job.fit(Manual(step), batches(job.rank))


class Sharpness(Optimizer):
    """Steps uphill, and then has an inner optimizer step from the old weights with the gradient found there."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})
        self.inner = SGD(self.param_groups, 0.05, momentum=0.9)

    @torch.no_grad()
    def first_step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["before"] = parameter.clone()
            parameter.add_(parameter.grad, alpha=0.01)
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.copy_(self.state[parameter]["before"])
        update(self.inner)


def sharpness_aware():
    def step(self, batch, _):
        optimizer = self.optimizers(use_pl_optimizer=False)
        self.manual_backward(self.loss(batch))
        optimizer.first_step()
        self.manual_backward(self.loss(batch))
        optimizer.second_step()

    return Manual(step, optimizer=Sharpness)


@program
def sharpness_aware_minimization(job):
    return job.fit(sharpness_aware(), batches(job.rank))


class Lookahead(Optimizer):
    def __init__(self, parameters):
        self.inner, self.count = Adam(parameters, 0.01), 0
        super().__init__(self.inner.param_groups, {})
        self.slow = [parameter.detach().clone() for parameter in self.param_groups[0]["params"]]

    def step(self, closure=None):
        loss = self.inner.step(closure)
        self.count += 1
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True) if self.count % 2 == 0 else ():
            fast.data.copy_(slow.lerp_(fast.data, 0.5))
        return loss


@program
def a_wrapper_with_slow_weights(job):
    return job.fit(Net(optimizer=Lookahead), batches(job.rank))


def replace_optimizer(trainer, module):
    if trainer.current_epoch == 1:
        trainer.optimizers = [sgd(module.parameters())]


@program
def an_optimizer_replaced_in_mid_run(job):
    return job.fit(Net(), batches(job.rank), callbacks=[hooks(on_train_epoch_start=replace_optimizer)], max_epochs=2)


class OwnPrecision(Precision):
    def optimizer_step(self, optimizer, model, closure, **options):
        loss = closure()
        optimizer.step(**options)
        return loss


@program
def a_precision_plugin_of_ones_own(job):
    return job.fit(Net(), batches(job.rank), plugins=[OwnPrecision()])


class OwnStep(Net):
    """It steps at every ``interval``-th batch, and with no closure."""

    interval = 1

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer_closure()
        if batch_idx % self.interval == 0:
            optimizer.optimizer.step()


@program
def an_optimizer_step_hook_that_skips_batches(job):
    model = OwnStep()
    model.interval = 2 + job.rank
    return job.fit(model, batches(job.rank))


@program
def warm_up_inside_optimizer_step(job):
    class Warming(Net):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            optimizer.step(closure=optimizer_closure)
            optimizer.param_groups[0]["lr"] = 0.01 * min(1, (self.global_step + 1) / 4)

    return job.fit(Warming(), batches(job.rank), accumulate_grad_batches=2, gradient_clip_val=0.5)


@program
def a_closure_that_is_evaluated_several_times(job):
    return job.fit(lbfgs(), batches(job.rank))


@program
def optimizer_state_sharded_over_the_ranks(job):
    return job.fit(Net(optimizer=lambda p: ZeroRedundancyOptimizer(list(p), Adam, lr=0.01)), batches(job.rank))


@program
def a_manual_step_under_a_loss_scaler_that_overflows(job):
    plugin = loss_scaler()
    plugin.scaler._init_scale = 2.0**20
    return job.fit(stepping_when(lambda *_: True), batches(job.rank, 10), plugins=[plugin])


@program(ranks=1)
def optimizers_that_step_during_backward(job):
    model = Manual(lambda self, batch, _: self.manual_backward(self.loss(batch)))
    for parameter in model.parameters():
        optimizer = sgd([parameter])
        parameter.register_post_accumulate_grad_hook(lambda _, optimizer=optimizer: update(optimizer))
    return job.fit(model, batches(0))


@program(ranks=1)
def an_inner_optimization_of_the_input(job):
    def loss(self, batch, _):
        change = torch.zeros_like(batch[0], requires_grad=True)
        attacker = SGD([change], 0.1, maximize=True)
        for _ in range(2):
            (change.grad,) = torch.autograd.grad(self.loss([batch[0] + change, batch[1]]), change)
            attacker.step()
        return self.loss([batch[0] + change.detach(), batch[1]])

    return job.fit(Net(loss), batches(0))


@program
def a_plain_backward_under_manual_optimization(job):
    def step(self, batch, _):
        self.loss(batch).backward()
        for parameter in self.parameters():
            torch.distributed.all_reduce(parameter.grad)
        update(self.optimizers())

    return job.fit(Manual(step), batches(job.rank))
