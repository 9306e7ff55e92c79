"""The dataset indices that the training loaders draw.

Indices are noted as the loader's own iterator takes them from its sampler, so no iterator or random number is used up.
"""

import operator
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_nanwatch.utils.patches import Patches

_MOST_PREFETCHED = 4096  # Workers may have drawn up to this many batches before the trainer gets them.


class _RecordingSampler:
    """Records what a sampler yields. It replaces the sampler only inside the loader's iterator."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.pending: deque[tuple[int, Any]] = deque(maxlen=_MOST_PREFETCHED)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self.pending.clear()
        return map(self._note, enumerate(self._sampler))

    def _note(self, numbered: tuple[int, Any]) -> Any:
        number, indices = numbered
        self.pending.append((number, list(indices) if isinstance(indices, list) else indices))
        return indices


def _as_ints(indices: Any) -> list[int]:
    indices = indices.tolist() if hasattr(indices, "tolist") else indices
    try:
        return list(map(operator.index, indices))
    except TypeError:
        return []


class DrawnIndices:
    """Notes the indices of each batch that some loaders yield."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._noted: dict[int, tuple[_RecordingSampler, weakref.ref[Any]]] = {}
        patches.callback(self._noted.clear)

    def follow(self, loader: object) -> None:
        """Record this loader's indices if its order can be followed. Call this before it makes its iterator."""
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            return
        if type(loader)._get_iterator is DataLoader._get_iterator and "_get_iterator" not in vars(loader):
            self._patches.wrap(loader, "_get_iterator", lambda make: self.make_iterator(make, loader))

    def make_iterator(self, make: Callable[[], Iterator[Any]], loader: DataLoader) -> Iterator[Any]:
        """Call ``make``, which makes this loader's iterator, so that the iterator's indices are recorded."""
        if not getattr(loader, "in_order", True):
            return make()
        name = "batch_sampler" if loader.batch_sampler is not None else "sampler"
        sampler = _RecordingSampler(getattr(loader, name))
        with Patches() as temporary:
            temporary.set(loader, name, sampler)
            iterator = make()
        self._noted[id(loader)] = sampler, weakref.ref(iterator)
        return iterator

    def worker_seed(self, loader: object) -> int | None:
        iterator = noted[1]() if (noted := self._noted.get(id(loader))) else None
        return iterator._base_seed if iterator is not None and iterator._num_workers else None

    def latest(self, loader: object) -> list[int]:
        """The indices of the batch that this loader has just yielded, or an empty list if they are not known."""
        found: list[int] = []
        if (noted := self._noted.get(id(loader))) and (iterator := noted[1]()) is not None:
            pending = noted[0].pending
            while pending and pending[0][0] < iterator._num_yielded:
                number, indices = pending.popleft()
                found = _as_ints(indices) if number == iterator._num_yielded - 1 else []
        return found


def stream_batch_size(loader: object) -> int:
    """The batch size of a loader over an ``IterableDataset``, which draws no indices, and 0 for any other."""
    streams = isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset)
    return (loader.batch_size or 0) if streams else 0  # type: ignore[attr-defined]


def failed_fetch(error: BaseException) -> tuple[Any, list[int]] | None:
    """If a ``DataLoader`` raised this, return its dataset and any indices that it is known to have been fetching."""
    iterators = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    if (iterator := next((each for each in iterators if isinstance(each, _BaseDataLoaderIter)), None)) is None:
        return None
    pending = dict(getattr(iterator._index_sampler, "pending", ()))
    return iterator._dataset, _as_ints(pending.get(iterator._num_yielded, ()))
