"""A small segmentation network with BatchNorm."""

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import override

from lightning_nanwatch.demo.layers import conv_block
from lightning_nanwatch.demo.shapes import COLOURS


class UNet(LightningModule):
    """One level down, one level up, and a skip connection.

    Args:
        width: Channels at full resolution.
        learning_rate: SGD's learning rate.
    """

    def __init__(self, width: int = 8, learning_rate: float = 0.05) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.stem = conv_block(COLOURS, width)
        self.down = conv_block(width, 2 * width, stride=2)
        self.up = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.merge = conv_block(2 * width, width)
        self.head = nn.Conv2d(width, COLOURS + 1, 1)

    @override
    def forward(self, images: Tensor) -> Tensor:
        fine = self.stem(images)
        return self.head(self.merge(torch.cat([fine, self.up(self.down(fine))], dim=1)))

    @override
    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        images, masks = batch
        return F.cross_entropy(self(images), masks)

    @override
    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        images, masks = batch
        self.log("val_loss", F.cross_entropy(self(images), masks), sync_dist=True)

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), self.learning_rate, momentum=0.9)
