"""Programs with unusual buffers and parameters."""

import copy

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint, ModelPruning
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torchmetrics import MeanMetric

from tests.end_to_end.corpus.harness import program
from tests.support.models import INF, NAN, Net, Validated, batches, hooks


def with_statistic(kind=Net, **options):
    model = kind(**options)
    model.register_buffer("recall", torch.zeros(3))
    return model


def divide_by_zero(trainer, module, *_):
    module.recall = torch.tensor([3.0, 1, 0]) / torch.tensor([4.0, 2, 0])


@program
def a_nan_statistic_written_at_each_epochs_end(job):
    saver = ModelCheckpoint(job.folder, save_last=True)
    callbacks = [hooks(on_train_epoch_end=divide_by_zero), saver]
    return job.fit(with_statistic(), batches(job.rank), None, callbacks, enable_checkpointing=True, max_epochs=3)


@program
def a_nan_statistic_that_only_rank_0_writes(job):
    writer = hooks(on_train_batch_end=lambda trainer, module, *_: job.rank or divide_by_zero(trainer, module))
    return job.fit(with_statistic(), batches(job.rank), callbacks=[writer], accumulate_grad_batches=2)


@program
def a_nan_statistic_written_in_validation(job):
    writer = hooks(on_validation_batch_end=lambda trainer, module, *_: module.recall.fill_(NAN))
    return job.fit(with_statistic(Validated), batches(job.rank), batches(9, 2), [writer], val_check_interval=2)


@program
def a_best_score_that_is_reset_to_infinity(job):
    def loss(self, batch, _):
        self.recall.clamp_(max=(value := self.loss(batch)).item())
        return value

    reset = hooks(on_train_epoch_start=lambda _, module: module.recall.fill_(INF))
    return job.fit(with_statistic(loss=loss), batches(job.rank), callbacks=[reset], max_epochs=2)


@program
def a_buffer_that_grows_at_each_step(job):
    def loss(self, batch, _):
        self.recall = torch.cat([self.recall, batch[0].mean()[None]])
        return self.loss(batch)

    return job.fit(with_statistic(loss=loss), batches(job.rank))


@program
def a_metric_with_nothing_to_average(job):
    model = Net()
    model.rare = MeanMetric()
    record = hooks(on_train_epoch_end=lambda _, module: module.log("rare", module.rare.compute()))
    return job.fit(model, batches(job.rank), callbacks=[record], max_epochs=2)


@program
def a_teacher_that_follows_the_student(job):
    def follow(trainer, module, *_):
        for slow, fast in zip(module.teacher.parameters(), module.head.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.1)

    model = Net()
    model.teacher = copy.deepcopy(model.head).requires_grad_(False)
    return job.fit(model, batches(job.rank), callbacks=[hooks(on_train_batch_end=follow)])


@program
def pruning_between_epochs(job):
    model = Net()
    pruning = ModelPruning("l1_unstructured", [(model.head, "weight")], amount=0.2, use_lottery_ticket_hypothesis=False)
    return job.fit(model, batches(job.rank), callbacks=[pruning], max_epochs=3)


@program
def spectral_norm_and_tied_weights(job):
    model = Net()
    model.body.extend([nn.Linear(16, 16), nn.Linear(16, 16)])
    model.body[-1].weight = model.body[-2].weight
    model.head = nn.utils.parametrizations.spectral_norm(model.head)
    return job.fit(model, batches(job.rank))


@program
def complex_weights_and_forbidden_transitions(job):
    def loss(self, batch, _):
        return self.loss(batch) + self.phase.abs().mean() + self.transitions.logsumexp(0) / 9

    model = Net(loss, lambda parameters: torch.optim.SGD(parameters, 0.01))
    model.phase = nn.Parameter(torch.ones(3, dtype=torch.complex64))
    model.transitions = nn.Parameter(torch.tensor([0.0, -INF, 1]))
    return job.fit(model, batches(job.rank))


def with_choices(**options):
    model = Net(lambda self, batch, _: self.loss(batch) + self.choices.softmax(0)[0], **options)
    model.choices = nn.Parameter(torch.zeros(4))
    return model


@program
def choices_that_are_ruled_out_in_mid_run(job):
    def rule_out(trainer, module):
        module.choices.data[1 + trainer.current_epoch] = -INF

    callbacks = [hooks(on_train_epoch_end=rule_out), ModelCheckpoint(job.folder, save_last=True)]
    return job.fit(with_choices(), batches(job.rank), None, callbacks, enable_checkpointing=True, max_epochs=3)


@program
def a_choice_that_is_ruled_out_as_the_training_starts(job):
    ban = hooks(on_train_start=lambda _, module: module.choices.data[1:2].fill_(-INF))
    return job.fit(with_choices(), batches(job.rank), callbacks=[ban])


@program
def a_padded_choice_that_the_optimizers_hook_rules_out(job):
    def optimizer(parameters):
        made = torch.optim.AdamW(parameters, 0.01)
        made.register_step_post_hook(lambda *_: model.choices.data[2:3].fill_(-INF))
        return made

    model = with_choices(optimizer=optimizer)
    model.frozen = nn.Parameter(torch.ones(2).half(), requires_grad=False)
    model.choices.data[3] = torch.finfo().min
    return job.fit(model, batches(job.rank))


@program
def a_frozen_best_score_that_is_reset_to_infinity(job):
    model = Net()
    model.best = nn.Parameter(torch.zeros(1), requires_grad=False)
    reset = hooks(on_train_epoch_start=lambda *_: model.best.data.fill_(INF))
    return job.fit(model, batches(job.rank), callbacks=[reset], max_epochs=2)


@program(ranks=1)
def a_frozen_layer_whose_storage_is_freed_between_its_uses(job):
    model = Net()
    model.reward = nn.BatchNorm1d(1 << 16).requires_grad_(False)
    tensors = [model.reward.weight, model.reward.running_mean]

    def resize(size):
        for each in tensors:
            each.untyped_storage().resize_(size * each.nbytes)
            each.data.fill_(size) if size else None

    offload = hooks(on_train_batch_end=lambda *_: resize(0), on_train_end=lambda *_: resize(1))
    return job.fit(model, batches(job.rank), callbacks=[offload])


@program(ranks=1)
def a_compiled_container_in_which_dynamo_finds_nothing_to_compile(job):
    torch.compiler.reset()
    graphs = []
    model = Net()
    model.body.compile(backend=lambda graph, _: graphs.append(graph.code) or graph.forward)
    job.fit(model, batches(job.rank))
    (job.folder / "graphs.txt").write_text("".join(graphs))
    return model


@program(ranks=1)
def a_recursion_that_nearly_reaches_pythons_limit(job):
    class Tree(nn.Module):
        def forward(self, x, depth):
            return self(x, depth - 1) if depth else x

    def loss(self, batch, _):
        return self.tree(self.loss(batch), 205)

    model = Net(loss)
    model.tree = Tree()
    return job.fit(model, batches(job.rank))


@program
def a_model_that_is_built_from_its_locals(job):
    class Configured(Net):
        def __init__(self, dropout):
            config = locals()
            del config["self"], config["__class__"]
            super().__init__(**config)
            assert config == {"dropout": dropout}

    return job.fit(Configured(0.1), batches(job.rank))


@program
def a_function_mode_around_the_layers(job):
    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return passed_on(func, args, kwargs or {})

    def passed_on(func, args, kwargs):
        return func(*args, **kwargs)

    def loss(self, batch, _):
        with Counting():
            return self.loss(batch)

    return job.fit(Net(loss, norm=nn.Identity), batches(job.rank))


class Opaque(torch.Tensor):
    """A weight format that supports little more than being moved around."""

    def __new__(cls, stored):
        return torch.Tensor._make_wrapper_subclass(cls, stored.shape, dtype=torch.float32)

    def __init__(self, stored):
        self.stored = stored

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func in (torch.ops.aten.detach.default, torch.ops.aten._to_copy.default):
            return cls(args[0].stored)
        raise NotImplementedError(func)


def with_frozen(weight):
    model = Net(optimizer=lambda parameters: torch.optim.AdamW([p for p in parameters if p.requires_grad], 0.01))
    model.frozen = nn.Parameter(weight, requires_grad=False)
    return model


@program(ranks=1)
def a_frozen_weight_with_few_ops(job):
    return job.fit(with_frozen(Opaque(torch.ones(4, dtype=torch.int8))), batches(0))


@program(ranks=1)
def a_frozen_quantised_weight(job):
    return job.fit(with_frozen(torch.quantize_per_tensor(torch.ones(4), 0.1, 0, torch.qint8)), batches(0))


@program(ranks=1)
def a_frozen_float4_weight(job):
    return job.fit(with_frozen(torch.ones(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)), batches(0))


@program(ranks=1)
def lazy_layers(job):
    model = Net(norm=lambda _: nn.LazyBatchNorm1d())
    model.head = nn.LazyLinear(3)
    return job.fit(model, batches(0))


@program(ranks=1)
def a_head_that_is_replaced_for_a_new_task(job):
    def new_head(trainer, module):
        module.head = nn.Linear(16, 3 + trainer.current_epoch)
        trainer.strategy.setup_optimizers(trainer)

    return job.fit(Net(), batches(0), callbacks=[hooks(on_train_epoch_start=new_head)], max_epochs=3)


@program
def a_large_feature_bank_that_is_rebuilt_in_inference_mode(job):
    @torch.inference_mode()
    def rebuild(trainer, module, *_):
        module.bank = module.bank + 1

    model = Net(norm=nn.Identity)
    model.register_buffer("bank", torch.zeros(1024, 64))
    strategy = DDPStrategy(broadcast_buffers=False)
    return job.fit(
        model, batches(job.rank), callbacks=[hooks(on_train_epoch_end=rebuild)], max_epochs=2, strategy=strategy
    )


@program
def large_prototypes_that_rank_0_moves_and_broadcasts(job):
    def move(trainer, module):
        if job.rank == 0:
            module.prototypes.add_(1)
        dist.broadcast(module.prototypes, 0)

    model = Net(norm=nn.Identity)
    model.register_buffer("prototypes", torch.zeros(1024, 64))
    return job.fit(model, batches(job.rank, 18), callbacks=[hooks(on_train_epoch_start=move)], max_epochs=2)
