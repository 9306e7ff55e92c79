"""Count DivergenceMonitor's alarms on healthy training, and time its judges.

One process stands in for data-parallel training: at each step it takes every rank's loss and local gradient norm on
that rank's own batch, and applies the mean gradient. The recorded tables then go through the real judges.

    python benchmarks/false_alarms.py [--seeds 3] [--steps 2400] [--cache FOLDER]
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from lightning_nanwatch.checks.divergence import RankOutliers
from lightning_nanwatch.checks.spikes import Spikes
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
    spikes, outliers, alarms = Spikes(), RankOutliers(tables[0].world_size), 0
    for table in tables:
        alarms += bool(spikes.judge(table) or outliers.judge(table))
    return alarms


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2400)
    parser.add_argument("--cache", type=Path, help="keep the recorded numbers here, and reuse them")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for model in (classifier, language_model, gan):
        for seed in range(options.seeds):
            world = 4 if seed % 3 == 2 else 2
            trace = record(model, options.steps, world, seed, options.cache)
            streams = trace.swapaxes(0, 1)
            together, alone = (sum(count_alarms(tables_of(each[:, :n])) for each in streams) for n in (world, 1))
            print(f"{model.__name__}, seed {seed}, {world} ranks: {together} alarms in {len(trace)} steps", end="; ")
            print(f"{alone} for rank 0 judged alone", flush=True)
    for world in (2, 1024):
        tables = tables_of(np.random.default_rng(0).lognormal(0, 0.3, (2000, world, 2)))
        began = time.process_time()
        alarms = count_alarms(tables)
        each = (time.process_time() - began) / len(tables) * 1e6
        print(f"log-normal noise, {world} ranks: {alarms} alarms, {each:.0f} microseconds a step")


if __name__ == "__main__":
    main()
