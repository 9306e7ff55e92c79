"""The dataset indices that the loaders draw.

Indices are noted as a loader's own iterator takes them from its sampler, so no iterator or random number is used up.
The notes belong to that iterator. Nothing is added to the loader, and nothing here keeps either of them alive.
"""

import operator
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakValueDictionary

from torch.utils.data import DataLoader, IterableDataset

from lightning_nanwatch.compat.loaders import MAKE_ITERATOR, batches_yielded, sampler_of, worker_seed
from lightning_nanwatch.records.internal_errors import InternalErrors
from lightning_nanwatch.utils.patches import Patches

_MOST_PREFETCHED = 4096  # Workers may have drawn up to this many batches before the trainer gets them.


class _RecordingSampler:
    """Records what a sampler yields. It replaces the sampler only inside the loader's iterator."""

    def __init__(self, sampler: Any, loader: DataLoader) -> None:
        self._sampler = sampler
        self.loader = weakref.ref(loader)
        self.pending: deque[tuple[int, Any]] = deque(maxlen=_MOST_PREFETCHED)
        self.fetched = 0  # The loop's own fetches have taken this many batches.

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self.pending.clear()
        self.fetched = 0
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


def recording_iterator(make: Callable[[DataLoader], Any], loader: DataLoader) -> Any:
    """Make the loader's iterator with ``make``, so that its indices are recorded if their order can be followed."""
    if isinstance(loader.dataset, IterableDataset) or not getattr(loader, "in_order", True):
        return make(loader)
    name = "batch_sampler" if loader.batch_sampler is not None else "sampler"
    with Patches() as temporary:
        temporary.set(loader, name, _RecordingSampler(getattr(loader, name), loader))
        return make(loader)


def _recorder(iterator: object) -> _RecordingSampler | None:
    sampler = sampler_of(iterator)
    return sampler if isinstance(sampler, _RecordingSampler) else None


def latest_indices(iterator: Any) -> list[int]:
    """The indices of the batch that this iterator has just yielded, or an empty list if they are not known."""
    found: list[int] = []
    if (recorder := _recorder(iterator)) is not None:
        while recorder.pending and recorder.pending[0][0] < batches_yielded(iterator):
            number, indices = recorder.pending.popleft()
            found = _as_ints(indices) if number == batches_yielded(iterator) - 1 else []
    return found


def has_own_iteration(loader: object) -> bool:
    """Whether this is a subclass of ``DataLoader`` whose code handles each batch on its way out."""
    return isinstance(loader, DataLoader) and type(loader).__iter__ is not DataLoader.__iter__


class DrawnIndices:
    """Notes which batch of each followed loader a fetch of the loop has taken.

    The user's code may have iterators of its own. The loop's is the one that moves between ``before_fetch`` and
    ``after_fetch``.
    """

    def __init__(self, patches: Patches) -> None:
        self._loaders: WeakValueDictionary[int, DataLoader] = WeakValueDictionary()
        # This has the count of each iterator's batches as the fetch began.
        self._iterators: dict[weakref.ref[Any], int] = {}
        self._drawn: dict[int, list[int]] = {}
        self._seeds: dict[int, int] = {}
        self._noting = InternalErrors().tolerated("follow the loaders", "Samples get no dataset index.")
        patches.callback(self._loaders.clear)
        with self._noting:
            patches.wrap_on_class(DataLoader, MAKE_ITERATOR, self._make_iterator)

    def follow(self, loader: object) -> None:
        """Call this before the loader makes its iterator."""
        if isinstance(loader, DataLoader):
            self._loaders[id(loader)] = loader

    def _make_iterator(self, make: Callable[[DataLoader], Any], loader: DataLoader) -> Any:
        if id(loader) not in self._loaders:
            return make(loader)
        iterator = recording_iterator(make, loader)
        with self._noting:
            if _recorder(iterator) is not None:
                self._iterators = self._iterators | {weakref.ref(iterator): 0}  # Another thread may be reading it.
            self._seeds[id(loader)] = worker_seed(iterator)
        return iterator

    def before_fetch(self) -> None:
        with self._noting:
            self._iterators = {ref: batches_yielded(each) for ref in self._iterators if (each := ref()) is not None}

    def after_fetch(self) -> None:
        self._drawn = {}
        with self._noting:
            for ref, before in self._iterators.items():
                if (iterator := ref()) is not None and batches_yielded(iterator) != before:
                    self._note_fetch(iterator, batches_yielded(iterator) - before)

    def _note_fetch(self, iterator: Any, taken: int) -> None:
        recorder = _recorder(iterator)
        assert recorder is not None
        loader = recorder.loader()
        recorder.fetched += 1
        is_read_ahead = has_own_iteration(loader) and recorder.fetched != batches_yielded(iterator)
        is_first_batch = batches_yielded(iterator) == 1  # Persistent workers begin again within a fetch, in a cycle.
        is_one_batch = (taken == 1 or is_first_batch) and id(loader) not in self._drawn
        is_certain = is_one_batch and not is_read_ahead
        self._drawn[id(loader)] = latest_indices(iterator) if is_certain else []

    def latest(self, loader: object) -> list[int]:
        """The indices of this loader's part of the latest fetch, or an empty list if they are not certain."""
        return self._drawn.get(id(loader), [])

    def worker_seed(self, loader: object) -> int | None:
        has_workers = id(loader) in self._loaders and self._loaders[id(loader)].num_workers > 0
        return self._seeds.get(id(loader)) if has_workers else None


def stream_batch_size(loader: object) -> int:
    """The batch size of a loader over an ``IterableDataset``, which draws no indices, and 0 for any other."""
    streams = isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset)
    return (loader.batch_size or 0) if streams else 0  # type: ignore[attr-defined]


def failed_fetch(error: BaseException) -> tuple[DataLoader | None, list[int]] | None:
    """If a ``DataLoader`` raised this, return it and the indices that it was fetching, as far as they are known."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    fetches = (each for each in frames if each.f_code.co_name == "__next__")
    of_torch = (each for each in fetches if each.f_globals.get("__name__") == DataLoader.__module__)
    if (fetch := next(of_torch, None)) is None:
        return None
    iterator = fetch.f_locals["self"]
    if (recorder := _recorder(iterator)) is None:
        return None, []
    return recorder.loader(), _as_ints(dict(recorder.pending).get(batches_yielded(iterator), ()))
