"""A small residual classifier for the digits."""

from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import override

from lightning_nanwatch.demo.layers import conv_block
from lightning_nanwatch.demo.supervised import Supervised


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = conv_block(width, width)
        self.conv = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)

    @override
    def forward(self, features: Tensor) -> Tensor:
        return F.relu(features + self.norm(self.conv(self.first(features))))


class ResNet(Supervised):
    """A stem, two residual blocks and a linear head.

    Args:
        width: Channels in every block.
        learning_rate: SGD's learning rate.
    """

    def __init__(self, width: int = 16, learning_rate: float = 0.05) -> None:
        super().__init__(learning_rate)
        self.stem = conv_block(1, width)
        self.layer1 = _Residual(width)
        self.layer2 = _Residual(width)
        self.head = nn.Linear(width, 10)

    @override
    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.layer2(self.layer1(self.stem(images))).mean((2, 3)))
