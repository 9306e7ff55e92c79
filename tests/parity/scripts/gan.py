"""Two models with an optimizer each, noise in the step, and a stream of data."""

import torch
import torch.distributed as dist
from parts import table
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset


class Stream(IterableDataset):
    def __iter__(self):
        return iter(table(4000).tensors[0][dist.get_rank() :: dist.get_world_size()])


dist.init_process_group("gloo")
maker, critic = (
    nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(a, 16), nn.Tanh(), nn.Linear(16, b)))
    for a, b in ((4, 12), (12, 1))
)
making, judging = (torch.optim.Adam(each.parameters(), 1e-3) for each in (maker, critic))
for real in DataLoader(Stream(), 8):
    fake = maker(torch.randn(len(real), 4))
    judging.zero_grad()
    F.softplus(-critic(real)).mean().backward()
    F.softplus(critic(fake.detach())).mean().backward()
    judging.step()
    making.zero_grad()
    F.softplus(-critic(fake)).mean().backward()
    making.step()
