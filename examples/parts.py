"""What the example scripts share: pictures of coloured squares, two small networks, and the start of a rank."""

import os
from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset

CLASSES = 4  # These are the background and three colours.


def start() -> int:
    """Join the other ranks, and return this one's number."""
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    return dist.get_rank()


def say(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(text, flush=True)


def squares(count: int, seed: int = 0) -> TensorDataset:
    """Images with one square each, the class of each pixel, and the square's class and corner."""
    draw = torch.Generator().manual_seed(seed)
    images = 0.1 * torch.randn(count, 3, 16, 16, generator=draw)
    masks = torch.zeros(count, 16, 16, dtype=torch.int64)
    labels = torch.randint(1, CLASSES, (count,), generator=draw)
    corners = torch.randint(0, 11, (count, 2), generator=draw)
    for image, mask, label, (x, y) in zip(images, masks, labels, corners, strict=True):
        image[label - 1, y : y + 5, x : x + 5] += 1
        mask[y : y + 5, x : x + 5] = label
    return TensorDataset(images, masks, labels, corners.float())


def shard(data: Dataset, shuffle: bool = True) -> DataLoader:
    return DataLoader(data, 8, sampler=DistributedSampler(data, shuffle=shuffle))


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, norm=nn.BatchNorm2d(outputs), relu=nn.ReLU()))


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = block(3, 8)
        self.down = block(8, 8, stride=2)
        self.head = nn.Conv2d(16, CLASSES, 1)

    def forward(self, images: Tensor) -> Tensor:
        fine = self.stem(images)
        return self.head(torch.cat([fine, F.interpolate(self.down(fine), scale_factor=2)], dim=1))


class ResNet(nn.Module):
    def __init__(self, outputs: int = CLASSES) -> None:
        super().__init__()
        self.stem = block(3, 8, stride=2)
        self.layer = block(8, 8)
        self.head = nn.Linear(8, outputs)

    def forward(self, images: Tensor) -> Tensor:
        features = self.stem(images)
        return self.head((features + self.layer(features)).mean((2, 3)))
