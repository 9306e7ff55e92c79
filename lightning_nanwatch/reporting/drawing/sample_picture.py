"""A picture of one sample in a replay bundle, if that sample is an image."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from lightning_nanwatch.records.bundle import Bundle

_SIDE = 192
_SMALLEST = 4  # A tensor narrower than this many pixels is more likely a table of features.
_HIGHLIGHT = (255, 0, 255)


@dataclass(frozen=True)
class Picture:
    png: bytes
    path: str  # The image's path in the batch.
    shape: tuple[int, ...]
    nonfinite: int  # The number of non-finite pixels.


def picture_of(bundle: Bundle, position: int) -> Picture | None:
    """Draw the sample's first image that has a non-finite pixel, or else its first image."""
    images = []
    for path, tensor in _parts(bundle, position):
        if tensor.is_complex() or tensor.is_sparse or min(tensor.shape) < 1:
            continue
        pixels = tensor.detach().double().numpy()
        if pixels.shape[0] in (1, 3):
            pixels = pixels.transpose(1, 2, 0)
        if pixels.shape[2] in (1, 3) and min(pixels.shape[:2]) >= _SMALLEST:
            images.append((path, tuple(tensor.shape), pixels, ~np.isfinite(pixels).all(axis=2)))
    if not images:
        return None
    path, shape, pixels, broken = max(images, key=lambda image: bool(image[3].any()))
    return Picture(_png(pixels, broken), path, shape, int(broken.sum()))


def _parts(bundle: Bundle, position: int) -> Iterator[tuple[str, Tensor]]:
    """Yield the sample's 3-dim tensors, from rows of stacked tensors and from lists with an entry for each sample."""
    for path, tensor in bundle.batch.items():
        if tensor.is_nested:
            continue
        if tensor.ndim == 4 and len(tensor) == bundle.batch_size and 0 <= position < len(tensor):
            yield f"{path}[{position}]", tensor[position]
        elif tensor.ndim == 3:
            for found in re.finditer(re.escape(f"[{position}]"), path):
                before = path[: found.start()]
                after = path[found.end() :]
                entries = [bundle.batch.get(f"{before}[{index}]{after}") for index in range(bundle.batch_size + 1)]
                if entries.pop() is None and all(entry is not None and entry.ndim == 3 for entry in entries):
                    yield path, tensor
                    break


def _png(pixels: np.ndarray, broken: np.ndarray) -> bytes:
    finite = pixels[np.isfinite(pixels)]
    # Normalisation is undone by stretching; percentiles keep one huge pixel from blacking out the rest.
    low, high = np.percentile(finite, [2, 98], method="nearest") if finite.size else (0.0, 1.0)
    if low == high:
        low = finite.min()
        high = finite.max()
    shades = (np.clip(np.nan_to_num(pixels, nan=low), low, high) - low) / (high - low or 1) * 255
    colours = np.broadcast_to(shades, (*broken.shape, 3)).astype(np.uint8)
    colours[broken] = _HIGHLIGHT
    zoom = _SIDE / max(broken.shape)
    size = (max(1, round(broken.shape[1] * zoom)), max(1, round(broken.shape[0] * zoom)))
    image = Image.fromarray(colours).resize(size, Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.BOX)
    if zoom < 4:  # A single pixel would be too small to see.
        pen = ImageDraw.Draw(image)
        for y, x in np.unique((np.argwhere(broken) * zoom).astype(int), axis=0).tolist():
            pen.rectangle((x - 2, y - 2, x + 2, y + 2), fill=_HIGHLIGHT)
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()
