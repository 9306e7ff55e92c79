"""scikit-learn's handwritten digits: 1,797 images of 8 x 8 pixels that need no download."""

from collections.abc import Sequence

import torch
from torch.utils.data import DataLoader, TensorDataset
from typing_extensions import override

from lightning_nanwatch.demo.faults import corrupt
from lightning_nanwatch.demo.supervised import FixedSplit

_HELD_OUT = 360  # This divides evenly among 1 to 6 ranks, so no sample is counted twice.


class Digits(FixedSplit):
    """A fixed split: 1,437 images to train on, and 360 that serve for both validation and test.

    Args:
        batch_size: Samples in each rank's batch.
        corrupt_samples: Indices in the training set of images that get a NaN pixel.
    """

    def __init__(self, batch_size: int = 16, corrupt_samples: Sequence[int] = ()) -> None:
        from sklearn.datasets import load_digits  # scikit-learn is an optional dependency.

        pixels, digits = load_digits(return_X_y=True)
        order = torch.randperm(len(digits), generator=torch.Generator().manual_seed(0))
        images = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8)[order] / 16
        labels = torch.tensor(digits, dtype=torch.int64)[order]
        train_set = TensorDataset(corrupt(images[_HELD_OUT:], corrupt_samples), labels[_HELD_OUT:])
        super().__init__(train_set, TensorDataset(images[:_HELD_OUT], labels[:_HELD_OUT]), batch_size)

    @override
    def test_dataloader(self) -> DataLoader:
        return self.val_dataloader()
