"""A small segmentation network with BatchNorm."""

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_nanwatch.demo.layers import conv_block
from lightning_nanwatch.demo.shapes import COLOURS
from lightning_nanwatch.demo.supervised import Supervised


class UNet(Supervised):
    """One level down, one level up, and a skip connection.

    Args:
        width: Channels at full resolution.
        learning_rate: SGD's learning rate.
    """

    def __init__(self, width: int = 8, learning_rate: float = 0.05) -> None:
        super().__init__(learning_rate)
        self.stem = conv_block(COLOURS, width)
        self.down = conv_block(width, 2 * width, stride=2)
        self.up = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.merge = conv_block(2 * width, width)
        self.head = nn.Conv2d(width, COLOURS + 1, 1)

    @override
    def forward(self, images: Tensor) -> Tensor:
        fine = self.stem(images)
        return self.head(self.merge(torch.cat([fine, self.up(self.down(fine))], dim=1)))
