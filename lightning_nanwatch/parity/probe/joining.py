"""Makes one batch of the ranks' shares, so that each sample is just what its rank has trained on."""

import io
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_nanwatch.parity.probe.trace import CannotCompare
from lightning_nanwatch.utils import batches
from lightning_nanwatch.utils.containers import rebuild, stored
from lightning_nanwatch.utils.random_state import random_state_kept


class Share(NamedTuple):
    """One rank's batch."""

    batch: Any
    records: bytes | None  # These are its samples as the dataset gave them, if a collate function has joined them.
    size: int
    full_size: int  # The loader had made it this large.


class Carrier:
    """A collate function that makes a ``Share``, of at most ``most`` samples. It may run in a loader's worker."""

    def __init__(self, collate: Callable[[Any], Any], is_batched: bool, most: int | None) -> None:
        self._collate = collate
        self._is_batched = is_batched
        self._most = most

    def __call__(self, records: Any) -> Share:
        if self._is_batched and isinstance(records, list):
            taken = records[: self._most]
            packed = _packed(taken)
            batch = collated(self._collate, taken)
            size = batches.batch_size(batch, len(taken)) or len(taken)
            return Share(batch, packed, size, size * len(records) // len(taken))
        batch = collated(self._collate, records)
        size = batches.batch_size(batch)
        taken = list(range(size))[: self._most]
        return Share(batch if len(taken) == size else batches.select(batch, taken, size), None, len(taken), size)


def _packed(records: list[Any]) -> bytes | None:
    with suppress(Exception):  # Such samples are joined after they have been collated.
        torch.save(batches.copied(records), buffer := io.BytesIO())
        return buffer.getvalue()
    return None


def _records(*shares: Share) -> list[Any]:
    return [record for each in shares for record in torch.load(io.BytesIO(each.records or b""), weights_only=False)]


def collated(collate: Callable[[Any], Any], records: Any, seed: int = 0) -> Any:
    """A choice that is made once for a batch, such as mixup's weight, comes out the same for every rank."""
    with random_state_kept(torch.device("cpu")):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        return collate(records)


def is_same(first: Any, second: Any) -> bool:
    ours, theirs = (batches.leaves(each) for each in (first, second))
    return len(ours) == len(theirs) and all(_is_equal(a, b) for (_, a), (_, b) in zip(ours, theirs, strict=True))


def _is_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor) and first.layout == torch.strided:
        return first.shape == second.shape and bool(((first == second) | (first != first) & (second != second)).all())
    is_readable = isinstance(first, (np.ndarray, str, int, float, list, tuple))
    return not is_readable or bool(np.array_equal(first, second))


def join(shares: Sequence[Share], collate: Callable[[Any], Any]) -> tuple[Any, list[Any] | None]:
    """Return the whole batch. If that is padded further than the shares are, return them with its padding too."""
    if len(shares) == 1:
        return shares[0].batch, None
    sizes = [each.size for each in shares]
    whole = None
    with suppress(Exception):  # The collate function may insist on the loader's batch size.
        whole = collated(collate, _records(*shares)) if all(each.records for each in shares) else None
    if whole is None or batches.batch_size(whole, sum(sizes)) == sizes[0]:
        return _concatenated([each.batch for each in shares], sizes), None
    own = [dict(batches.tensors_of(each.batch)) for each in shares]
    again = [dict(batches.tensors_of(collated(collate, _records(each), seed=1))) for each in shares]
    rows = [range(*ends) for ends in pairwise([0, *accumulate(sizes)])]
    columns = []
    for path, tensor in batches.tensors_of(whole):
        parts = [each[path] for each in own if path in each]
        if len(parts) == len(shares) and (axis := _batch_axis(tensor, parts, sizes)) is not None:
            is_random = not all(_is_equal(a[path], b.get(path)) for a, b in zip(own, again, strict=True))
            columns.append(_Column(tensor.movedim(axis, 0), [each.movedim(axis, 0) for each in parts], axis, is_random))
    if any(each.is_random for each in columns):
        _restore_draws(columns, sizes)
    if not (padded_axes := {each.axis for each in columns if each.is_padded}):
        return whole, None
    time_first = 1 in padded_axes
    return whole, [_rows_of(whole, span, sum(sizes), time_first, each) for span, each in zip(rows, own, strict=True)]


class _Column(NamedTuple):
    """A tensor of the whole batch that has a row for each sample, and the ranks' own. Rows are on the first axis."""

    whole: Tensor
    parts: list[Tensor]
    axis: int
    is_random: bool

    @property
    def is_padded(self) -> bool:
        return sum(each.numel() for each in self.parts) < self.whole.numel()


def _restore_draws(columns: list[_Column], sizes: list[int]) -> None:
    """Give each sample what its rank has drawn for it. Its lengths and labels show its row if the batch is sorted."""
    fixed = [each for each in columns if not (each.is_random or each.is_padded)]

    def key(rows: list[Tensor]) -> str:
        return repr([each.flatten()[:16].tolist() for each in rows])

    free = defaultdict(list)
    for row in range(sum(sizes)):
        free[key([each.whole[row] for each in fixed])].append(row)
    keys = [key([each.parts[rank][row] for each in fixed]) for rank, size in enumerate(sizes) for row in range(size)]
    is_matched = Counter(keys) == {name: len(rows) for name, rows in free.items()}
    order = [free[each].pop(0) for each in keys] if is_matched else list(range(sum(sizes)))
    is_reordered = order != sorted(order)
    for column in columns:
        for part, rows in zip(column.parts, torch.tensor(order).split(sizes), strict=True):
            if column.is_random or is_reordered:
                column.whole[rows] = _pasted(part, column.whole[rows])


def _batch_axis(whole: Tensor, parts: list[Tensor], sizes: list[int]) -> int | None:
    def fits(axis: int) -> bool:
        return whole.shape[axis] == sum(sizes) and [each.shape[axis] for each in parts] == sizes

    is_alike = whole.layout == torch.strided and not whole.is_nested and all(each.ndim == whole.ndim for each in parts)
    return next(filter(fits, range(min(whole.ndim, 2))), None) if is_alike else None


def _pasted(part: Tensor, place: Tensor) -> Tensor:
    """Write a share over its rows, on whichever side leaves their padding as it is."""
    if all(have >= need for have, need in zip(place.shape, part.shape, strict=True)):
        starts = product(*({0, have - need} for have, need in zip(place.shape, part.shape, strict=True)))
        corners = [place[tuple(slice(at, at + n) for at, n in zip(each, part.shape, strict=True))] for each in starts]
        max(corners, key=lambda each: int((each == part).sum())).copy_(part)
    return place


def _rows_of(whole: Any, rows: range, size: int, time_first: bool, own: dict[str, Tensor]) -> Any:
    """A tensor that has no row for each sample, such as a list of all boxes, stays the rank's own."""
    uncut = {id(tensor) for path, tensor in batches.tensors_of(whole)}
    shared = {path for path, tensor in batches.tensors_of(whole) if size not in tensor.shape[:2]}

    def choose(path: str, tensor: Tensor) -> Tensor:
        is_ragged = id(tensor) in uncut and path in shared and path in own and own[path].shape[1:] == tensor.shape[1:]
        return own[path] if is_ragged and own[path].ndim and len(own[path]) < len(tensor) else tensor

    return batches.map_tensors(batches.select(whole, list(rows), size, time_first), choose)


def _concatenated(parts: list[Any], sizes: list[int]) -> Any:
    first = parts[0]
    is_list = isinstance(first, (list, tuple)) and batches.children(first) is None and len(first) == sizes[0]
    if is_list or batches.holds_samples(first, sizes[0]):
        return rebuild(first, list(enumerate(item for part in parts for item in stored(part))))
    if (keys := batches.children(first)) is not None:
        inner = [dict(batches.children(each) or ()) for each in parts]
        return rebuild(first, [(key, _concatenated([each[key] for each in inner], sizes)) for key, _ in keys])
    if not isinstance(first, (Tensor, np.ndarray)) or sizes[0] not in first.shape[:2]:
        return first
    axis = first.shape.index(sizes[0])
    if len({(*each.shape[:axis], *each.shape[axis + 1 :]) for each in parts}) > 1:
        shapes = " and ".join(str(tuple(each.shape)) for each in parts[:2])
        raise CannotCompare(
            f"the ranks' batches come ready-made, with shapes such as {shapes} that cannot be joined. "
            "Let the DataLoader's collate_fn do the padding"
        )
    return torch.cat(parts, axis) if isinstance(first, Tensor) else np.concatenate(parts, axis)
