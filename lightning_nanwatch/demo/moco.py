"""Momentum contrast on the digits: a model whose step gathers from all ranks and writes to a buffer."""

import copy

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import override

from lightning_nanwatch.demo.layers import conv_block

_FEATURES = 16


class _Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = conv_block(1, 8)
        self.down = conv_block(8, 16, stride=2)
        self.head = nn.Linear(16 * 4 * 4, _FEATURES)

    @override
    def forward(self, images: Tensor) -> Tensor:
        return F.normalize(self.head(self.down(self.stem(images)).flatten(1)), dim=1)


class MoCo(LightningModule):
    """Learns to match an image with its shifted copy, against a queue of earlier keys from all ranks.

    Args:
        queue_size: Keys in the queue.
        momentum: The share of the key encoder's weights that a step keeps.
        temperature: Divides the similarities.
        learning_rate: SGD's learning rate.
    """

    queue: Tensor

    def __init__(
        self, queue_size: int = 128, momentum: float = 0.99, temperature: float = 0.2, learning_rate: float = 0.003
    ) -> None:
        super().__init__()
        self.momentum = momentum
        self.temperature = temperature
        self.learning_rate = learning_rate
        self.query_encoder = _Encoder()
        self.key_encoder = copy.deepcopy(self.query_encoder).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(queue_size, _FEATURES), dim=1))

    @override
    def on_train_batch_start(self, batch: list[Tensor], batch_idx: int) -> None:
        for key, query in zip(self.key_encoder.parameters(), self.query_encoder.parameters(), strict=True):
            key.lerp_(query.detach(), 1 - self.momentum)

    @override
    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        loss, keys = self._contrast(batch[0])
        all_keys = self.trainer.strategy.all_gather(keys).reshape(-1, _FEATURES)
        self.queue.copy_(torch.cat([all_keys, self.queue])[: len(self.queue)])
        return loss

    @override
    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.log("val_loss", self._contrast(batch[0])[0], sync_dist=True)

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.query_encoder.parameters(), self.learning_rate, momentum=0.9)

    def _contrast(self, images: Tensor) -> tuple[Tensor, Tensor]:
        queries = self.query_encoder(images)
        keys = self.key_encoder(images.roll(1, dims=-1))
        positive = (queries * keys).sum(dim=1, keepdim=True)
        negative = queries @ self.queue.clone().T  # The queue changes before the backward pass.
        logits = torch.cat([positive, negative], dim=1) / self.temperature
        return -logits.log_softmax(dim=1)[:, 0].mean(), keys
