"""Plain scripts whose loops differ: in how they fetch, accumulate, scale, skip, step and end."""

import itertools
import threading
from contextlib import nullcontext, suppress

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

from tests.end_to_end.corpus.harness import script
from tests.support.scripts import loader_of, loss_of, mlp, samples, train, wrapped


@script
def shuffled_epochs_with_workers_and_a_validation(job):
    model = wrapped(mlp())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    loader = loader_of(shuffle=True, num_workers=1)
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            loss_of(model.train(), batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        schedule.step()
        with torch.no_grad():
            dist.all_reduce(sum(loss_of(model.eval(), batch) for batch in loader_of()))
        if job.rank == 0:
            torch.save(model.module.state_dict(), job.folder / "last.pt")
    return model


@script
def accumulation_under_no_sync_with_a_short_last_window(job):
    model = wrapped(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = loader_of()
    for index, batch in enumerate(loader, 1):
        is_due = index % 4 == 0 or index == len(loader)
        with nullcontext() if is_due else model.no_sync():
            (loss_of(model, batch) / 4).backward()
        if is_due:
            optimizer.step()
            optimizer.zero_grad()
    return model


@script
def random_windows_of_an_array_with_the_next_batch_fetched_before_backward(job):
    model = wrapped(mlp(norm=False))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    torch.manual_seed(job.rank)
    data = samples()
    batch = data[torch.randint(96, (8,))]
    for _ in range(14):
        for micro in range(2):
            model.require_backward_grad_sync = micro == 1
            loss = loss_of(model, batch) / 2
            batch = data[torch.randint(96, (8,))]
            loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
    return model


def scaled(fused):
    model = wrapped(mlp(norm=False))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**21)
    for batch in [*loader_of(), *loader_of()]:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, batch)
        scaler.scale(loss).backward()
        if not fused:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**21
    return model


@script
def a_scaler_that_overflows(job):
    return scaled(fused=False)


@script(ranks=1)
def a_scaler_with_a_fused_optimizer(job):
    return scaled(fused=True)


@script
def its_own_skip_after_a_bad_gradient_norm(job):
    model = wrapped(mlp(norm=False))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in loader_of(samples(x={21: torch.nan, 37: torch.nan})):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()
    return model


@script(ranks=1)
def its_own_skip_before_backward(job):
    model = mlp(norm=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in loader_of(samples(x={0: torch.nan, 37: torch.inf})):
        if (loss := loss_of(model, batch)).isfinite():
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return model


@script
def it_cleans_its_gradients(job):
    model = wrapped(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for index, batch in enumerate(loader_of()):
        optimizer.zero_grad()
        (model(batch[0]).square().mean() * (index != 2)).sqrt().backward()
        for each in model.parameters():
            each.grad.nan_to_num_(0, 0, 0)
        optimizer.step()
    return model


@script
def uneven_inputs_under_join(job):
    model = wrapped(mlp())
    with model.join():
        train(model, list(loader_of())[: 3 + 2 * job.rank])
    return model


def with_lbfgs():
    model = wrapped(mlp(dropout=0))
    optimizer = torch.optim.LBFGS(model.parameters(), 0.5, max_iter=3)
    for batch in loader_of(size=24):

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := loss_of(model, batch)).backward()
            return loss

        optimizer.step(closure)
    return model


@script(ranks=1)
def lbfgs(job):
    return with_lbfgs()


@script
def lbfgs_under_ddp(job):
    return with_lbfgs()


@script
def an_optimizer_that_shards_its_state(job):
    model = wrapped(mlp())
    return train(model, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01))


@script
def rank_0_alone_predicts_with_gradients_on_and_takes_a_saliency_map(job):
    model = wrapped(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if job.rank == 0:
        with FlopCounterMode(display=False), torch.no_grad():
            model.module.eval()(torch.ones(2, 6))
    for _ in range(2):
        train(model.train(), optimizer=optimizer)
        if job.rank == 0:
            for batch in DataLoader(samples(24), 8):
                model.module.eval()(batch[0])
            model.module(x := torch.ones(2, 6, requires_grad=True)).sum().backward(inputs=[x])
        dist.barrier()
    return model


@script
def a_prefetcher_that_copies_and_an_endless_loader(job):
    def endless(loader):
        for epoch in itertools.count():
            loader.sampler.set_epoch(epoch)
            yield from ([each.clone() for each in batch] for batch in loader)

    ahead = (first for first, _ in itertools.pairwise(endless(loader_of(shuffle=True))))
    return train(wrapped(mlp()), itertools.islice(ahead, 15))


@script
def a_stream_that_each_rank_shards(job):
    class Stream(IterableDataset):
        def __iter__(self):
            return (record for index, record in enumerate(samples()) if index % 2 == job.rank)

    return train(wrapped(mlp()), DataLoader(Stream(), 8), epochs=2)


@script(ranks=1)
def a_new_iterator_for_each_batch_and_two_loaders(job):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    labelled = loader_of(shuffle=True)
    for unlabelled in loader_of(size=12):
        loss = loss_of(model, next(iter(labelled))) + model(unlabelled[0]).square().mean() / 10
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


@script(ranks=1)
def gradients_from_autograd_grad(job):
    model = mlp()
    optimizer = torch.optim.SGD(parameters := list(model.parameters()), 0.1)
    for batch in loader_of():
        for each, gradient in zip(parameters, torch.autograd.grad(loss_of(model, batch), parameters), strict=True):
            each.grad = gradient
        optimizer.step()
    return model


@script(ranks=1)
def optimizers_that_step_within_backward(job):
    model = mlp()
    optimizers = {each: torch.optim.SGD([each], 0.1) for each in model.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        parameter.grad = None

    handles = [each.register_post_accumulate_grad_hook(step) for each in model.parameters()]
    for batch in loader_of():
        loss_of(model, batch).backward()
    for each in handles:
        each.remove()
    return model


@script(ranks=1)
def a_tensor_with_no_module(job):
    holder = nn.ParameterList([torch.randn(6)])
    point = torch.zeros(6, requires_grad=True)
    optimizer = torch.optim.Adam([point], 0.1)
    for _ in range(10):
        optimizer.zero_grad()
        (point - holder[0].detach()).square().sum().backward()
        optimizer.step()
    holder[0].data += point.detach()
    return holder


@script(ranks=1)
def training_on_another_thread(job):
    model = mlp()
    for _ in range(2):
        thread = threading.Thread(target=train, args=(model,))
        thread.start()
        thread.join()
    return model


@script(ranks=1)
def an_error_that_it_catches_and_a_smaller_batch(job):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for index, batch in enumerate(loader_of()):
        with suppress(RuntimeError):
            optimizer.zero_grad()
            loss_of(model, [batch[0][:, : 6 - (index == 2)], *batch[1:]]).backward()
            optimizer.step()
    return model


@script(ranks=1)
def a_checkpoint_that_it_loads_again_without_the_prefix(job):
    model = mlp()
    state = {f"module.{key}": value for key, value in mlp().state_dict().items()}
    if model.load_state_dict(state, strict=False).missing_keys:
        model.load_state_dict({key.removeprefix("module."): value for key, value in state.items()})
    return train(model)


@script
def a_loop_that_keeps_its_locals_as_its_config(job):
    def main(rate):
        config = locals()
        model = train(wrapped(mlp()))
        dist.all_reduce(torch.ones(1))
        assert config == {"rate": rate}
        return model

    return main(0.1)


def shard(seed, count=96):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :3].argmax(1), torch.ones(count))


@script
def ranks_that_each_begin_with_another_of_two_corpora(job):
    def passes(loader):
        for epoch in range(3):
            loader.sampler.set_epoch(epoch)
            yield from loader

    streams = [passes(loader_of(shard(seed), shuffle=True)) for seed in range(2)]
    return train(wrapped(mlp()), (next(streams[(step + job.rank) % 2]) for step in range(36)))


@script
def shards_of_one_length_that_are_each_read_once(job):
    loaders = (loader_of(shard(seed), shuffle=True) for seed in range(3))
    return train(wrapped(mlp()), itertools.chain.from_iterable(loaders))


@script
def a_validation_in_which_each_batch_takes_one_of_two_branches(job):
    model = train(wrapped(mlp()), loader_of())
    with torch.no_grad():
        for index, (x, _, _) in enumerate(loader_of()):
            if (index + job.rank) % 2:
                dist.all_reduce(model(x).sum())
            else:
                dist.all_reduce(model(x).sum() * 0)
    return train(model, loader_of())
