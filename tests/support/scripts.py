"""What a plain script is made of, and a way to run one under the pack in a process that is already there."""

import os
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from lightning_nanwatch.attach.request import Request
from lightning_nanwatch.attach.triggers import Triggers
from tests.support.ranks import launch


@contextmanager
def attached(folder, **options):
    """Do to this process what ``nanwatch run`` does. The block's end stands for the end of the process."""
    request = Request({"dirpath": str(folder), **options}, str(folder), str(folder / "notes"), os.uname().nodename, 0)
    with Triggers(request) as triggers:
        try:
            yield
        except BaseException as error:
            triggers.end_process(error)
            raise
        triggers.end_process(None)


def launch_script(script, folder, world=2, timeout=60, **options):
    """Call ``script(rank)`` on watched ranks that have met, and return each rank's ``Exit``."""

    def job(rank):
        with attached(folder, **options):
            if world > 1:
                dist.init_process_group("gloo")
            torch.manual_seed(0)
            return script(rank)

    return launch(job, world, timeout=timeout)


def run_script(script, folder, world=2, **options):
    """The same for a script that must succeed. Returns each rank's value."""
    exits = launch_script(script, folder, world, **options)
    assert not any(each.code for each in exits), "\n".join(each.output + (each.error or "") for each in exits)
    return [each.value for each in exits]


def samples(count=96, **spoiled):
    """Six features, a class and a weight for each. ``x={7: value}`` replaces the features of record 7."""
    draw = torch.Generator().manual_seed(0)
    x = torch.randn(count, 6, generator=draw)
    columns = {"x": x, "y": x[:, :3].argmax(1), "weight": torch.ones(count)}
    for name, values in spoiled.items():
        for index, value in values.items():
            columns[name][index] = value
    return TensorDataset(*columns.values())


def loader_of(data=None, size=8, shuffle=False, **options):
    data = samples() if data is None else data
    if dist.is_initialized():
        return DataLoader(data, size, sampler=DistributedSampler(data, shuffle=shuffle), **options)
    return DataLoader(data, size, shuffle=shuffle, **options)


def mlp(outputs=3, inputs=6, norm=True, dropout=0.1):
    middle = [nn.BatchNorm1d(16)] * norm
    return nn.Sequential(nn.Linear(inputs, 16), *middle, nn.ReLU(), nn.Dropout(dropout), nn.Linear(16, outputs))


def wrapped(model, **options):
    return DistributedDataParallel(model, **options) if dist.is_initialized() else model


def loss_of(model, batch):
    return (nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none") * batch[2]).mean()


def train(model, loader=None, optimizer=None, loss=loss_of, epochs=1):
    loader = loader_of() if loader is None else loader
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.01)
    for epoch in range(epochs):
        if isinstance(getattr(loader, "sampler", None), DistributedSampler):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
    return model
