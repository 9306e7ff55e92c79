"""Synthetic pictures of coloured squares on noise, labelled for segmentation or for detection."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset
from typing_extensions import override

from lightning_nanwatch.demo.supervised import FixedSplit

COLOURS = 3
IGNORED = -100  # Cross-entropy ignores this label.
_TRAIN = 256
_HELD_OUT = 64


def _draw(index: int, height: int = 16, width: int = 16) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """An image with two or three squares, its class for each pixel (0 is background), and its detection target."""
    generator = torch.Generator().manual_seed(index)
    image = 0.1 * torch.randn(COLOURS, height, width, generator=generator)
    mask = torch.zeros(height, width, dtype=torch.int64)
    labels = torch.randperm(COLOURS, generator=generator)[: 2 + index % 2] + 1
    corners = (torch.rand(len(labels), 2, generator=generator) * torch.tensor([width - 4, height - 4])).long()
    for label, (x, y) in zip(labels.tolist(), corners.tolist(), strict=True):
        image[label - 1, y : y + 5, x : x + 5] += 1
        mask[y : y + 5, x : x + 5] = label
    boxes = torch.cat([corners, corners + 5], dim=1).float()
    return image, mask, {"boxes": boxes, "labels": labels, "image_id": torch.tensor(index)}


class Masks(FixedSplit):
    """256 images to train on and 64 to validate on, with a class for each pixel.

    Args:
        batch_size: Samples in each rank's batch.
        unlabelled: Indices in the validation set of images in which every pixel is ignored.
    """

    def __init__(self, batch_size: int = 8, unlabelled: Sequence[int] = ()) -> None:
        drawn = [_draw(index) for index in range(_TRAIN + _HELD_OUT)]
        images = torch.stack([each[0] for each in drawn])
        masks = torch.stack([each[1] for each in drawn])
        masks[_TRAIN:][list(unlabelled)] = IGNORED
        train_set = TensorDataset(images[:_TRAIN], masks[:_TRAIN])
        super().__init__(train_set, TensorDataset(images[_TRAIN:], masks[_TRAIN:]), batch_size)


class Boxes(LightningDataModule):
    """256 images of differing sizes. A batch is a list of images and a list of target dicts, as torchvision has it.

    Args:
        batch_size: Samples in each rank's batch.
    """

    def __init__(self, batch_size: int = 4) -> None:
        super().__init__()
        drawn = [_draw(index, 16 + index % 3 * 2, 16 + index % 5) for index in range(_TRAIN)]
        self.batch_size = batch_size
        self.train_set: Any = [(image, target) for image, _, target in drawn]

    @override
    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train_set, self.batch_size, shuffle=True, collate_fn=_as_lists)


def _as_lists(samples: list[tuple[Tensor, dict[str, Tensor]]]) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
    return [image for image, _ in samples], [target for _, target in samples]
