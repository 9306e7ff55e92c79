"""A small one-stage detector that takes its inputs as torchvision's detectors do."""

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import override

from lightning_nanwatch.demo.shapes import COLOURS

_STRIDE = 4


class Detector(LightningModule):
    """Predicts a class for each cell of a grid, and a box for the cell that holds an object's centre.

    Args:
        learning_rate: SGD's learning rate after the warm-up.
        warmup_steps: Steps over which the learning rate rises in a line.
    """

    def __init__(self, learning_rate: float = 0.02, warmup_steps: int = 30) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.warmup_steps = warmup_steps
        self.backbone = nn.Sequential(
            nn.Conv2d(COLOURS, 16, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(16, 16, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2),
        )
        self.classes = nn.Conv2d(16, COLOURS + 1, 1)
        self.boxes = nn.Conv2d(16, 4, 1)

    @override
    def forward(self, images: list[Tensor], targets: list[dict[str, Tensor]]) -> Tensor:
        """The mean loss. Images may differ in size."""
        return torch.stack([self._loss(*sample) for sample in zip(images, targets, strict=True)]).mean()

    @override
    def training_step(self, batch: tuple[list[Tensor], list[dict[str, Tensor]]], batch_idx: int) -> Tensor:
        return self(*batch)

    @override
    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.SGD(self.parameters(), self.learning_rate, momentum=0.9)
        warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 1e-3, total_iters=self.warmup_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": warmup, "interval": "step"}}

    def _loss(self, image: Tensor, target: dict[str, Tensor]) -> Tensor:
        features = self.backbone(image[None])
        boxes = target["boxes"] / _STRIDE
        last_cell = boxes.new_tensor([features.size(3) - 1, features.size(2) - 1])
        cells = ((boxes[:, :2] + boxes[:, 2:]) / 2).minimum(last_cell).long()
        x, y = cells.unbind(dim=1)
        labels = cells.new_zeros(1, *features.shape[2:])
        labels[0, y, x] = target["labels"]
        box_loss = F.mse_loss(self.boxes(features)[0, :, y, x].T, boxes - cells.repeat(1, 2))
        return F.cross_entropy(self.classes(features), labels) + box_loss
