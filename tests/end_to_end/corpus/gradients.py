"""Programs that change their gradients before, in or after the all-reduce."""

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from tests.end_to_end.corpus.harness import program
from tests.support.models import Net, batches, hooks

LONG = 104  # batches, which is past the first periodic audit of the all-reduce


def from_step(step, change):
    return [
        hooks(on_train_batch_start=lambda trainer, module, *_: change(module) if trainer.global_step == step else None)
    ]


def mask_in_place(module):
    module.head.weight.register_post_accumulate_grad_hook(lambda weight: weight.grad[:, ::2].zero_() is None or None)


@program
def a_mask_on_gradients_from_mid_run(job):
    return job.fit(Net(), batches(job.rank, LONG), callbacks=from_step(50, mask_in_place))


@program
def a_mask_on_gradients_that_are_views_of_buckets(job):
    strategy = DDPStrategy(gradient_as_bucket_view=True)
    return job.fit(Net(), batches(job.rank, LONG), callbacks=from_step(50, mask_in_place), strategy=strategy)


@program
def a_tensor_hook_that_reverses_gradients(job):
    reverse = from_step(1, lambda module: module.body[0].weight.register_hook(lambda gradient: -0.1 * gradient))
    return job.fit(Net(), batches(job.rank), callbacks=reverse)


@program
def a_hook_on_the_node_that_accumulates(job):
    def halve(module):
        weight = module.head.weight
        module.node = torch.autograd.graph.get_gradient_edge(weight).node
        module.node.register_hook(lambda *_: weight.grad.mul_(0.5) is None or None)

    return job.fit(Net(), batches(job.rank, LONG), callbacks=from_step(50, halve))


class Communicating(Net):
    """Its comm hook returns ``change(self, mean)`` for each bucket."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def on_train_start(self):
        def on_completion(done):
            return self.change(self, done.value()[0])

        def hook(state, bucket):
            future = dist.all_reduce(bucket.buffer().div_(self.trainer.world_size), async_op=True).get_future()
            return future.then(on_completion)

        self.trainer.model.register_comm_hook(None, hook)


@program
def a_comm_hook_that_keeps_the_largest_after_a_warm_up(job):
    model = Communicating(lambda self, mean: mean * (mean.abs() > mean.abs().quantile(0.9 * (self.global_step > 9))))
    return job.fit(model, batches(job.rank, LONG))


@program
def a_comm_hook_that_freezes_training_for_a_while(job):
    return job.fit(Communicating(lambda self, mean: mean * (not 3 <= self.global_step < 6)), batches(job.rank, 9))


@program
def a_comm_hook_that_sums(job):
    return job.fit(Communicating(lambda _, mean: mean * 2), batches(job.rank))


@program
def a_comm_hook_that_compresses(job):
    compress = hooks(on_train_start=lambda t, _: t.model.register_comm_hook(None, default_hooks.fp16_compress_hook))
    return job.fit(Net(), batches(job.rank), callbacks=[compress])


@program
def gradients_rescaled_after_backward(job):
    class Normalising(Net):
        def on_after_backward(self):
            for parameter in self.parameters():
                parameter.grad = parameter.grad / (parameter.grad.norm() + 1e-3)

    return job.fit(Normalising(), batches(job.rank))


@program
def a_penalty_on_the_gradient(job):
    def loss(self, batch, _):
        inputs = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(fit := self.loss([inputs, batch[1]]), inputs, create_graph=True)
        return fit + slope.square().sum()

    return job.fit(Net(loss), batches(job.rank))


@program
def a_branch_that_only_some_ranks_take(job):
    def loss(self, batch, batch_idx):
        return self.loss(batch) + (self.side(batch[0]).square().mean() / 9 if batch_idx % 2 == self.global_rank else 0)

    model = Net(loss)
    model.side = nn.Linear(6, 2)
    return job.fit(model, batches(job.rank), strategy=DDPStrategy(find_unused_parameters=True))


@program
def layers_frozen_in_mid_run(job):
    freeze = from_step(3, lambda module: module.body.requires_grad_(False))
    return job.fit(Net(), batches(job.rank), callbacks=freeze, strategy=DDPStrategy(find_unused_parameters=True))


@program
def a_parameter_that_each_rank_keeps_for_itself(job):
    model = Net(lambda self, batch, _: self.loss([batch[0] * self.own, batch[1]]))
    model.own = nn.Parameter(torch.ones(6))
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["own", ".own"])
    return job.fit(model, batches(job.rank))


@program
def a_loss_over_features_gathered_from_all_ranks(job):
    def loss(self, batch, _):
        return self.loss(batch) + self.all_gather(self(batch[0]), sync_grads=True).var() / 9

    return job.fit(Net(loss), batches(job.rank))


@program
def scalars_whose_gradients_add_up_to_zero(job):
    def loss(self, batch, _):
        return (torch.stack(list(self.mix)).softmax(0) * batch[0].flatten()[:13]).sum()

    model = Net(loss).requires_grad_(False)
    model.mix = nn.ParameterList(nn.Parameter(torch.zeros(())) for _ in range(13))
    return job.fit(model, batches(job.rank))


@program
def a_complex_weight_that_is_used_conjugated(job):
    model = Net(
        lambda self, batch, _: self.loss(batch) + (self.phase.conj() * (1 + 2j)).real.mean(),
        lambda parameters: torch.optim.SGD(parameters, 0.01),
    )
    model.phase = nn.Parameter(torch.ones(2000, dtype=torch.complex64))
    return job.fit(model, batches(job.rank))
