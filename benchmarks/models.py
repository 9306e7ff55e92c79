"""The three models that step time is measured on."""

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn

# The batch size, but for the MLP the hidden layers: a larger batch there adds only loading, which flatters a guard.
USUAL = {"cnn": 27, "transformer": 22, "mlp": 8}  # on two cores, about the 180, 170 and 6 ms that the aims are set for
SMALL = {"cnn": 12, "transformer": 10, "mlp": 2}


class Classifier(LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self.net(batch[0]).flatten(0, -2), batch[1].flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4)


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*convolution(width, width), nn.ReLU(), *convolution(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.body(x))


def convolution(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)]


def cnn(width: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in [(3, width), (width, 2 * width), (2 * width, 4 * width)]:
        layers += [
            *convolution(inputs, outputs, 1 if inputs == 3 else 2),
            nn.ReLU(),
            Residual(outputs),
            Residual(outputs),
        ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, 10))


def transformer(width: int) -> nn.Module:
    blocks = [nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(4)]
    return nn.Sequential(nn.Embedding(1000, width), *blocks, nn.Linear(width, 1000))


def mlp(width: int, depth: int) -> nn.Module:
    hidden = [layer for index in range(depth) for layer in (nn.Linear(width if index else 64, width), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(width, 10))


def build(name: str, scale: float, small: bool = True) -> tuple[Classifier, list[Tensor], int]:
    """A model with about ``scale`` times the usual parameters, 512 samples, and one rank's batch size."""
    torch.manual_seed(0)
    size, width = (SMALL if small else USUAL)[name], round((32 if name == "cnn" else 128) * scale**0.5 / 4) * 4
    if name == "transformer":
        return Classifier(transformer(width)), [torch.randint(1000, (512, 64)), torch.randint(1000, (512, 64))], size
    if name == "cnn":
        return Classifier(cnn(width)), [torch.randn(512, 3, 32, 32), torch.randint(10, (512,))], size
    return Classifier(mlp(width, size)), [torch.randn(512, 64), torch.randint(10, (512,))], 32
