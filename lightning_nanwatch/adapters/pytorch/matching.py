"""Finds the rows of a model's inputs in a loader's batch, by their contents. It waits for the device."""

import torch
from torch import Tensor

_MOST_VALUES = 4096  # No more values of a row than this are compared.
_ALIKE = 0.9  # A row that was scaled or normalised has at least this correlation with what it was.


def rows_in_batch(batch: list[Tensor], size: int, inputs: list[Tensor]) -> list[int] | None:
    """The position in the batch of each row of the inputs, or None if the contents do not show it.

    >>> images = torch.tensor([[1.0, 2, 4], [9, 1, 3], [0, 7, 5]])
    >>> rows_in_batch([images], 3, [images[[2, 0]]]), rows_in_batch([images], 3, [images / 255 - 1])
    ([2, 0], [0, 1, 2])
    >>> rows_in_batch([images], 3, [images.flip(0) / 255]) is None
    True
    """
    pairs = [pair for own in batch for given in inputs if (pair := _comparable(own, given, size)) is not None]
    pairs.sort(key=lambda pair: -pair[0].shape[1])
    exact = next(filter(None, (_equal_rows(*pair) for pair in pairs)), None)
    return exact or (list(range(size)) if any(_are_in_order(*pair) for pair in pairs) else None)


def _comparable(own: Tensor, given: Tensor, size: int) -> tuple[Tensor, Tensor] | None:
    """Both as matrices on the host. A sequence may have lost its last tokens."""
    if not (own.ndim and given.ndim and own.numel() and given.numel()) or len(own) != size:
        return None
    first, second = (each.detach().reshape(len(each), -1) for each in (own, given))
    width = min(first.shape[1], second.shape[1])
    if own.is_complex() or given.is_complex() or (first.shape[1] != second.shape[1] and own.ndim != 2):
        return None
    step = width // _MOST_VALUES + 1
    if own.is_floating_point() and given.is_floating_point():
        first = first[:, :width].to(given.dtype)
    return first[:, :width:step].cpu().double().nan_to_num(), second[:, :width:step].cpu().double().nan_to_num()


def _equal_rows(own: Tensor, given: Tensor) -> list[int] | None:
    """Rows that mostly repeat, as labels and masks do, show nothing."""
    places: dict[bytes, list[int]] = {}
    for position, row in enumerate(own.numpy()):
        places.setdefault(row.tobytes(), []).append(position)
    found = [places.get(row.tobytes(), []) for row in given.numpy()]
    if not all(found) or 4 * len(places) < 3 * len(own):
        return None
    return [row if row in each else each[0] for row, each in enumerate(found)]


def _are_in_order(own: Tensor, given: Tensor) -> bool:
    if own.shape != given.shape or own.shape[1] < 3:
        return False
    first, second = (torch.nn.functional.normalize(each - each.mean(1, keepdim=True)) for each in (own, given))
    likeness = (first @ second.T).nan_to_num()
    is_own_match = (likeness.diagonal() > _ALIKE) & (likeness.diagonal() >= likeness.amax(1) - 1e-6)
    return 4 * int(is_own_match.sum()) >= 3 * len(own) - 1 and bool(is_own_match.any())
