"""Faults to inject into an otherwise healthy run."""

from collections.abc import Iterable

from torch import Tensor


def corrupt(images: Tensor, indices: Iterable[int]) -> Tensor:
    """Return a copy of ``images`` in which each of the given samples has one NaN pixel, at its centre.

    Raises:
        ValueError: If there is no sample with one of the indices.
    """
    images = images.clone()
    height, width = images.shape[-2:]
    for index in indices:
        if not 0 <= index < len(images):
            raise ValueError(f"Cannot corrupt sample {index}: the indices run from 0 to {len(images) - 1}.")
        images[index, ..., height // 2, width // 2] = float("nan")
    return images
