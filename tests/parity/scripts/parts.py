"""What the scripts that are compared share. Each takes the names of its variations as arguments."""

import sys

import torch
from torch import nn
from torch.utils.data import TensorDataset


def has(word):
    return word in sys.argv


def table(count, seed=0):
    draw = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 12, generator=draw)
    return TensorDataset(x, x[:, :3].argmax(1))


def mlp(norm=False):
    return nn.Sequential(nn.Linear(12, 24), *[nn.BatchNorm1d(24)] * norm, nn.GELU(), nn.Dropout(0.2), nn.Linear(24, 3))


def sentences(count):
    draw = torch.Generator().manual_seed(0)
    return [torch.randint(2, 30, (int(n),), generator=draw) for n in torch.randint(3, 14, (count,), generator=draw)]
