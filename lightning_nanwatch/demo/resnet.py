"""A small residual classifier for the digits."""

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import override

from lightning_nanwatch.demo.layers import conv_block


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = conv_block(width, width)
        self.conv = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)

    @override
    def forward(self, features: Tensor) -> Tensor:
        return F.relu(features + self.norm(self.conv(self.first(features))))


class ResNet(LightningModule):
    """A stem, two residual blocks and a linear head.

    Args:
        width: Channels in every block.
        learning_rate: SGD's learning rate.
    """

    def __init__(self, width: int = 16, learning_rate: float = 0.05) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.stem = conv_block(1, width)
        self.layer1 = _Residual(width)
        self.layer2 = _Residual(width)
        self.head = nn.Linear(width, 10)

    @override
    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.layer2(self.layer1(self.stem(images))).mean((2, 3)))

    @override
    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        return F.cross_entropy(self(images), labels)

    @override
    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        images, labels = batch
        self.log("val_loss", F.cross_entropy(self(images), labels), sync_dist=True)

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), self.learning_rate, momentum=0.9)
