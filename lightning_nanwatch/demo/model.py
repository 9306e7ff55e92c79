"""An ordinary image classifier. It knows nothing of the pack."""

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics.classification import MulticlassAccuracy
from typing_extensions import override


class DigitsCNN(LightningModule):
    """Two convolutions with BatchNorm, and a linear head, for 8 x 8 images.

    Args:
        width: Channels in the first convolution. The second has twice as many.
        learning_rate: AdamW's learning rate in the first epoch. It halves after each.
    """

    def __init__(self, width: int = 16, learning_rate: float = 5e-3) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.features = nn.Sequential(
            nn.Conv2d(1, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, 2 * width, 3, padding=1, bias=False),
            nn.BatchNorm2d(2 * width),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
        self.head = nn.Linear(2 * width * 4 * 4, 10)
        self.accuracy = MulticlassAccuracy(10, average="micro")

    @override
    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images).flatten(1))

    @override
    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        return F.cross_entropy(self(images), labels)

    @override
    def validation_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self._evaluate(batch, "val")

    @override
    def test_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self._evaluate(batch, "test")

    @override
    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.AdamW(self.parameters(), self.learning_rate)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.5)]

    def _evaluate(self, batch: list[Tensor], prefix: str) -> Tensor:
        images, labels = batch
        logits = self(images)
        loss = F.cross_entropy(logits, labels)
        self.accuracy.update(logits, labels)
        self.log(f"{prefix}_loss", loss, sync_dist=True)
        self.log(f"{prefix}_accuracy", self.accuracy)
        return loss
