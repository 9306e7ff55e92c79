"""Plain scripts whose models differ: several at once or in turn, compiled, traced, sharded or called in parts."""

import copy
import gc
import pickle
import weakref
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.end_to_end.corpus.harness import script
from tests.support.scripts import loader_of, loss_of, mlp, samples, train, wrapped


def gan(job):
    generator = wrapped(mlp(6, inputs=4))
    critic = wrapped(mlp(1, norm=False))
    optimizers = [torch.optim.Adam(each.parameters(), 1e-3) for each in (generator, critic)]
    torch.manual_seed(job.rank)
    for real, *_ in [*loader_of(), *loader_of(), *loader_of()]:
        critic.zero_grad()
        F.softplus(-critic(real)).mean().backward()
        fake = generator(torch.randn(8, 4))
        F.softplus(critic(fake.detach())).mean().backward()
        optimizers[1].step()
        generator.zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        optimizers[0].step()
    return nn.ModuleList([generator, critic])


@script
def a_gan_with_two_wrappers(job):
    return gan(job)


@script(ranks=1)
def a_gan_on_one_device(job):
    return gan(job)


@script(ranks=1)
def a_gradient_penalty(job):
    def loss(model, batch):
        x = batch[0].requires_grad_()
        (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return loss_of(model, batch) + (gradient.norm(dim=1) - 1).square().mean()

    return train(mlp(norm=False), loss=loss)


@script
def a_teacher_with_a_student(job):
    student = wrapped(mlp())
    teacher = copy.deepcopy(student.module).requires_grad_(False)

    def loss(model, batch):
        with torch.no_grad():
            for own, learnt in zip(teacher.parameters(), model.parameters(), strict=True):
                own.lerp_(learnt, 0.1)
            target = teacher(batch[0]).softmax(1)
        return F.kl_div(model(batch[0]).log_softmax(1), target, reduction="batchmean") + loss_of(teacher, batch)

    return nn.ModuleList([train(student, loss=loss, epochs=2), teacher])


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = mlp(norm=False, dropout=0)
        self.critic = mlp(1, norm=False, dropout=0)

    def act(self, state, allowed):
        policy = torch.distributions.Categorical(logits=self.actor(state).masked_fill(~allowed, -torch.inf))
        return policy.log_prob(action := policy.sample()), self.critic(state), action


@script(ranks=1)
def reinforcement_learning_through_a_method_with_masked_actions(job):
    agent = Agent()
    optimizer = torch.optim.Adam(agent.parameters(), 1e-3)
    for _ in range(8):
        steps = [agent.act(torch.randn(6), torch.tensor([True, True, False])) for _ in range(20)]
        loss = sum((value - action).square() - chance * (action - value.detach()) for chance, value, action in steps)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return agent


@script
def an_encoder_and_a_decoder_with_one_backward_pass_and_two_optimizers(job):
    parts = nn.ModuleList([wrapped(mlp(4)), wrapped(mlp(3, inputs=4), gradient_as_bucket_view=True)])
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in parts]
    for batch in [*loader_of(), *loader_of(), *loader_of()]:
        loss_of(lambda x: parts[1](parts[0](x)), batch).backward()
        for each in optimizers:
            each.step()
            each.zero_grad()
    return parts


def one_after_another(job):
    for fold in range(3):
        model = train(wrapped(mlp()), epochs=3, loss=lambda model, batch, fold=fold: loss_of(model, batch) * 100**fold)
        weight, statistics = (weakref.ref(next(each)) for each in (model.parameters(), model.buffers()))
        last = copy.deepcopy(getattr(model, "module", model))
        del model
        gc.collect()
        assert weight() is None
        assert statistics() is None
    return last


@script
def several_wrapped_models_that_are_freed_one_after_another(job):
    return one_after_another(job)


@script(ranks=1)
def several_models_that_are_freed_one_after_another(job):
    return one_after_another(job)


@script(ranks=1)
def a_copy_and_an_optimizer_for_each_task(job):
    model = mlp(norm=False)
    for batch in loader_of():
        learner = train(copy.deepcopy(model), [batch, batch])
        for own, learnt in zip(model.parameters(), learner.parameters(), strict=True):
            own.data.lerp_(learnt.data, 0.5)
    return model


@script
def a_probe_that_rank_0_trains_alone(job):
    model = wrapped(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        train(model, optimizer=optimizer)
        if job.rank == 0:
            train(mlp(), DataLoader(samples(24), 8))
    return model


@script
def layers_that_are_unfrozen_and_wrapped_again(job):
    model = mlp()
    model[0].requires_grad_(False)
    train(wrapped(model))
    return train(wrapped(model.requires_grad_()))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x):
        return self.body(x) + x[:, :3]


def compiled(job, wrap):
    graphs = []
    torch.compiler.reset()
    model = train(wrap(partial(torch.compile, backend=lambda graph, _: graphs.append(graph.code) or graph.forward)))
    assert graphs
    (job.folder / f"graphs_{job.rank}.txt").write_text("".join(graphs))
    return model


@script(ranks=1)
def a_model_that_is_compiled_whole(job):
    return compiled(job, lambda compile: compile(mlp(), fullgraph=True))


@script
def a_compiled_wrapper(job):
    return compiled(job, lambda compile: compile(wrapped(Residual())))


@script
def a_wrapper_around_a_compiled_model(job):
    return compiled(job, lambda compile: wrapped(compile(mlp())))


@script(ranks=1)
def a_model_within_a_compiled_function(job):
    torch.compiler.reset()
    return train(mlp(), loss=torch.compile(loss_of, backend="aot_eager", fullgraph=True))


@script(ranks=1)
def a_model_that_is_traced_exported_and_pickled_between_epochs(job):
    model = train(mlp())
    x = torch.ones(2, 6)
    copies = [torch.jit.trace(model.eval(), x), torch.jit.script(model), torch.fx.symbolic_trace(model)]
    copies += [torch.export.export(model, (x,)).module(), pickle.loads(pickle.dumps(model))]
    assert all(torch.allclose(each(x), model(x)) for each in copies)
    (job.folder / "model.txt").write_text(copies[0].code + copies[2].code)
    return train(model.train())


@script(ranks=1)
def a_traced_model_that_trains(job):
    return train(torch.jit.trace(mlp(dropout=0), torch.randn(4, 6)))


@script(ranks=1)
def gradients_of_each_sample_by_vmap(job):
    model = train(mlp(norm=False, dropout=0))

    def loss(weights, x):
        return torch.func.functional_call(model, weights, x).sum()

    torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), torch.ones(4, 6))
    return train(model)


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 6)
        self.rest = mlp(norm=False)

    def forward(self, x):
        return checkpoint(self.rest, self.first(x), use_reentrant=True)


@script
def activation_checkpoints_in_the_model_and_in_the_loss(job):
    def loss(model, batch):
        return checkpoint(lambda x: F.cross_entropy(x.tanh(), batch[1]), model(batch[0]), use_reentrant=False)

    return train(wrapped(Checkpointed()), loss=loss, epochs=2)


@script(ranks=1)
def a_lazy_recurrent_model_whose_output_is_changed_in_place(job):
    parts = nn.ModuleList([nn.LSTM(2, 4, batch_first=True), nn.LazyLinear(3)])

    def loss(parts, batch):
        scores = parts[1](parts[0](batch[0].view(-1, 3, 2))[0])
        scores /= 2
        return F.cross_entropy(scores[:, -1], batch[1])

    return train(parts, loss=loss)


@script
def a_model_under_fsdp2_that_is_evaluated_first(job):
    model = mlp(norm=False)
    for part in (model[0], model):
        fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    with torch.no_grad():
        model(torch.ones(2, 6))
    return train(model, optimizer=optimizer, epochs=2)


@script
def two_models_that_each_train_for_one_shuffled_epoch(job):
    train(wrapped(mlp()), loader_of(shuffle=True))
    return train(wrapped(mlp()), loader_of(shuffle=True))
