"""Count DivergenceMonitor's alarms on healthy training, and time its judges.

One process stands in for data-parallel training: at each step it takes every rank's loss and local gradient norm on
that rank's own batch, and applies the mean gradient. The recorded tables then go through the real judges: all
ranks together, and rank 0 alone as on one device. A step that the judge would skip has still been applied.

    python benchmarks/false_alarms.py [--seeds 3] [--steps 2400] [--cache FOLDER]
"""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from lightning_nanwatch.checks.divergence.outliers import RankOutliers
from lightning_nanwatch.checks.divergence.rank_spikes import RankSpikes, rank_spike
from lightning_nanwatch.checks.divergence.spikes import Spikes, SpikeWarnings
from lightning_nanwatch.engine.policy import SkipBudget
from lightning_nanwatch.records.table import Table


def update(optimizer, loss_of_a_batch, world):
    """One data-parallel step. Returns each rank's loss and local gradient norm."""
    parameters, rows, local = optimizer.param_groups[0]["params"], [], []
    for _ in range(world):
        loss = loss_of_a_batch()
        local.append(torch.autograd.grad(loss, parameters))
        rows.append((loss.item(), torch.cat([each.ravel() for each in local[-1]]).norm().item()))
    for parameter, gradients in zip(parameters, zip(*local, strict=True), strict=True):
        parameter.grad = sum(gradients) / world
    optimizer.step()
    return rows


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.LeakyReLU(0.2), nn.Linear(32, outputs))


def classifier(steps, world, seed):
    """Fits 512 samples until the loss is near zero, with warm restarts."""
    x = torch.randn(512, 10)
    y = (x @ torch.randn(10, 4)).argmax(1)
    model = mlp(10, 4)
    optimizer = torch.optim.Adam(model.parameters(), 2e-2, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 400)

    def loss():
        chosen = torch.randint(512, (8 << seed % 3,))
        return F.cross_entropy(model(x[chosen]), y[chosen])

    for _ in range(steps):
        yield [update(optimizer, loss, world)]
        schedule.step()


def language_model(steps, world, seed):
    """One causal attention layer that predicts the next byte of Python's argparse module."""
    text = torch.tensor(list(Path(argparse.__file__).read_bytes())) % 128
    tokens, places, mix, head = layers = nn.ModuleList(
        [nn.Embedding(128, 16), nn.Embedding(16, 16), nn.Linear(16, 48), mlp(16, 128)]
    )
    optimizer = torch.optim.AdamW(layers.parameters(), 5e-3, fused=True)

    def loss():
        window = text[torch.randint(len(text) - 17, (4, 1)) + torch.arange(17)]
        hidden = tokens(window[:, :-1]) + places.weight
        hidden = hidden + F.scaled_dot_product_attention(*mix(hidden)[:, None].chunk(3, -1), is_causal=True)[:, 0]
        return F.cross_entropy(head(hidden).flatten(0, 1), window[:, 1:].flatten())

    for _ in range(steps):
        yield [update(optimizer, loss, world)]


def gan(steps, world, seed):
    """Learns eight clusters on a ring. Odd seeds use the hinge loss, under which the generator's changes sign."""
    generator, critic = mlp(4, 2), mlp(2, 1)
    optimizers = [torch.optim.Adam(net.parameters(), 3e-3, (0.5, 0.999), fused=True) for net in (critic, generator)]
    angles = torch.arange(8) * torch.pi / 4
    centres = 2 * torch.stack([angles.cos(), angles.sin()], 1)
    penalty = (lambda score: F.relu(1 + score)) if seed % 2 else F.softplus

    def critic_loss():
        real = centres[torch.randint(8, (16,))] + 0.1 * torch.randn(16, 2)
        return (penalty(-critic(real)) + penalty(critic(generator(torch.randn(16, 4)).detach()))).mean()

    def generator_loss():
        score = -critic(generator(torch.randn(16, 4)))
        return (score if seed % 2 else F.softplus(score)).mean()

    for _ in range(steps):
        yield [update(optimizers[0], critic_loss, world), update(optimizers[1], generator_loss, world)]


def regression(steps, world, weight, batch=16):
    """Fits a noisy linear map, with ``weight(step, errors)`` turning the samples' squared errors into the loss."""
    truth, model = torch.randn(10, 1), mlp(10, 1)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)

    def loss(step):
        x = torch.randn(batch, 10)
        return weight(step, (model(x) - x @ truth - torch.randn(batch, 1)).square().ravel())

    for step in range(steps):
        yield [update(optimizer, partial(loss, step), world)]


def term_switched_on(steps, world, seed):
    """A term 100 or 1,000 times the size of the loss joins it a quarter of the way in."""
    return regression(
        steps, world, lambda step, errors: errors.mean() * (1 + (step >= steps // 4) * 10 ** (2 + seed % 2))
    )


def term_ramped_in(steps, world, seed):
    """The weight of a term rises to 1,000 over 30, 100 or 300 steps."""
    length = (30, 100, 300)[seed % 3]
    return regression(steps, world, lambda step, e: e.mean() * (1 + 1000 * np.clip((step - steps // 4) / length, 0, 1)))


def task_switch(steps, world, seed):
    """Half-way, the model must start again on targets 30 times as large."""
    truths, model = torch.randn(2, 10, 1), mlp(10, 1)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)

    def loss(task):
        x = torch.randn(16, 10)
        return F.mse_loss(model(x), (x @ truths[task] + torch.randn(16, 1)) * (1 + 29 * task))

    for step in range(steps):
        yield [update(optimizer, partial(loss, int(step >= steps // 2)), world)]


def tasks_by_step(steps, world, seed):
    """Every second, third or fourth step belongs to a task whose loss is 200 times larger."""
    return regression(steps, world, lambda step, errors: errors.mean() * (200 if step % (2 + seed % 3) == 1 else 1))


def tasks_in_blocks(steps, world, seed):
    """The same two tasks, in blocks of 4, 25 or 200 steps."""
    block = (4, 25, 200)[seed % 3]
    return regression(steps, world, lambda step, errors: errors.mean() * (200 if step // block % 2 else 1))


def growing_sequences(steps, world, seed):
    """A loss summed over sequences that grow from 8 to 2,048 items, in two jumps or little by little."""

    def summed(step, errors):
        stage = 2 * step / steps if seed % 2 else 3 * step // steps
        return errors[: int(8 * 16**stage)].sum()

    return regression(steps, world, summed, batch=2048)


def diffusion(steps, world, seed):
    """Each of 4 samples is weighted by the inverse square of a log-normal noise level."""
    return regression(steps, world, lambda _, errors: (errors / (1.2 * torch.randn(4)).exp().square()).mean(), batch=4)


def sparse_rewards(steps, world, seed):
    """About one batch in 12 holds a reward, which weighs 3,000 times as much as another sample."""
    return regression(steps, world, lambda _, errors: (errors * (1 + 3000 * (torch.rand(16) < 0.005))).mean())


STEADY = (classifier, language_model, gan)
CHANGING = (term_switched_on, term_ramped_in, task_switch, tasks_by_step, tasks_in_blocks, growing_sequences)
HEAVY_TAILED = (diffusion, sparse_rewards)


def record(model, steps, world, seed, cache):
    """An array of steps x optimizers x ranks x (loss, norm)."""
    path = cache and cache / f"{model.__name__}_{steps}_{world}_{seed}.npy"
    if path and path.exists():
        return np.load(path)
    torch.manual_seed(seed)
    trace = np.array(list(model(steps, world, seed)))
    if path:
        cache.mkdir(parents=True, exist_ok=True)
        np.save(path, trace)
    return trace


def tables_of(trace):
    zeros = np.zeros(trace.shape[1])
    return [
        Table.of(loss=each[:, 0], grad_norm=each[:, 1], scale=zeros, last=zeros, batch_size=zeros) for each in trace
    ]


def count_alarms(tables):
    """The steps at which the default settings would warn."""
    spikes, outliers = SpikeWarnings(), RankOutliers(tables[0].world_size)
    rank_spikes, found = RankSpikes(), []
    for table in tables:
        found.append(spikes.judge(table))
        if spikes.spikes.run_length:
            found += rank_spikes.release(everything=True)
        elif table.world_size > 1:
            if spike := rank_spikes.judge(table):
                found += [rank_spike(spike)] * spike.is_extreme
                rank_spikes.hold(spike, rank_spike(spike))
            found += rank_spikes.release()
    found += [spikes.release(), *rank_spikes.release(everything=True)]
    warnings = sum(each is not None and each.severity != "note" for each in found)
    return warnings + sum(outliers.judge(table) is not None for table in tables)


def count_skips(tables):
    """The steps that ``on_spike="skip"`` would drop, and whether it would stop the run."""
    spikes, rank_spikes, budget, skips = Spikes(), RankSpikes(), SkipBudget(10, 0.25), 0
    for table in tables:
        spike = bool(spikes.judge(table) or (table.world_size > 1 and rank_spikes.judge(table)))
        if spike and budget.refusal():
            return skips, True
        budget.note(spike)
        skips += spike
    return skips, False


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2400)
    parser.add_argument("--cache", type=Path, help="keep the recorded numbers here, and reuse them")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Run | Ranks | Warnings | Steps skipped | Runs stopped |\n|---|---|---|---|---|")
    for model in (*STEADY, *CHANGING, *HEAVY_TAILED):
        traces = [record(model, options.steps, 4 if s % 3 == 2 else 2, s, options.cache) for s in range(options.seeds)]
        streams = [stream for trace in traces for stream in trace.swapaxes(0, 1)]
        for ranks, runs in (("2 or 4", streams), ("1", [stream[:, :1] for stream in streams])):
            tables = [tables_of(run) for run in runs]
            skips, stops = np.sum([count_skips(each) for each in tables], axis=0)
            print(f"| {model.__name__} | {ranks} | {sum(map(count_alarms, tables))} | {skips} | {stops} |", flush=True)
    for world in (2, 1024):
        tables = tables_of(np.random.default_rng(0).lognormal(0, 0.3, (2000, world, 2)))
        began = time.process_time()
        alarms = count_alarms(tables)
        each = (time.process_time() - began) / len(tables) * 1e6
        print(f"log-normal noise, {world} ranks: {alarms} alarms, {each:.0f} microseconds a step")


if __name__ == "__main__":
    main()
