"""Finds out which ``DataLoader`` a step's batch came from, by watching every loader while the guard is open."""

import math
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_nanwatch.capture.drawn_indices import DrawnIndices
from lightning_nanwatch.utils.batches import UnreadableBatchError, tensors_of
from lightning_nanwatch.utils.patches import Patches


@dataclass
class _Fetch:
    """The latest batch of one loader, and how many it has given since the last step."""

    loader: DataLoader
    indices: list[int]
    number: int
    memory: tuple[int, int]  # This is the address and the size of the batch's first tensor.
    count: int
    seconds: float


def _memory(batch: object) -> tuple[int, int]:
    """Both are 0 for a batch with no tensor on the host."""
    with suppress(UnreadableBatchError, RuntimeError):
        return next(((each.data_ptr(), each.numel()) for _, each in tensors_of(batch) if each.is_cpu), (0, 0))
    return 0, 0


class PlainData:
    """Implements ``Data``. A batch has indices only while its loader gives exactly one batch for each step."""

    batches_per_epoch, batches_per_step = math.inf, 1

    def __init__(self, patches: Patches) -> None:
        self._indices = DrawnIndices(patches)
        self._fetches: dict[int, _Fetch] = {}
        self._owners: WeakKeyDictionary[Any, Callable[[], DataLoader | None]] = WeakKeyDictionary()
        self._current: _Fetch | None = None
        self._read_ahead: WeakSet[DataLoader] = WeakSet()
        self.loaders: dict[str, Any] = {}
        self.may_reorder = False
        self.on_fetch: Callable[[], None] = lambda: None
        make, fetch = DataLoader._get_iterator, _BaseDataLoaderIter.__next__
        patches.set_on_class(DataLoader, "_get_iterator", lambda loader: self._make_iterator(make, loader))
        patches.set_on_class(_BaseDataLoaderIter, "__next__", lambda iterator: self._fetch(fetch, iterator))

    def _make_iterator(self, make: Callable[[DataLoader], Any], loader: DataLoader) -> Any:
        is_stream = isinstance(loader.dataset, IterableDataset)
        iterator = make(loader) if is_stream else self._indices.make_iterator(partial(make, loader), loader)
        # A loader with persistent workers holds its iterator, and any other may be held by nothing else.
        self._owners[iterator] = weakref.ref(loader) if loader.persistent_workers else lambda: loader
        return iterator

    def _fetch(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        began, batch = time.perf_counter(), fetch(iterator)
        if (owner := self._owners.get(iterator)) is not None and (loader := owner()) is not None:
            seconds, earlier = time.perf_counter() - began, self._fetches.pop(id(loader), None)
            count, indices = earlier.count + 1 if earlier else 1, self._indices.latest(loader)
            self._fetches[id(loader)] = _Fetch(loader, indices, iterator._num_yielded, _memory(batch), count, seconds)
            self.on_fetch()
        return batch

    def begin(self, batch: object) -> None:
        """Work out which fetch this batch came from."""
        fetches, self._fetches, (address, size) = list(self._fetches.values()), {}, _memory(batch)
        same = [each for each in fetches if address and each.memory[0] == address]
        for each in same:
            each.indices = each.indices if each.memory[1] == size else []  # The step may get only a part of the batch.
        single = [each for each in fetches if each.count == 1 and each.loader not in self._read_ahead]
        # A loader that has given two batches before its first step is being read ahead.
        self._read_ahead.update(each.loader for each in fetches if not same and 1 < each.count == each.number)
        self._current = current = same[-1] if same else single[0] if len(single) == 1 else None
        self.may_reorder = bool(address) and not same
        self.loaders = {} if current is None else {"": current.loader}
        if len(single) > 1:  # The step's batch may be made of several loaders' batches.
            self._current, self.loaders = None, {}

    @property
    def seconds(self) -> float:
        """How long the loop has waited for the current batch."""
        return self._current.seconds if self._current is not None else 0.0

    @property
    def starts_epoch(self) -> bool:
        return self._current is not None and self._current.number == 1

    @property
    def ends_epoch(self) -> bool:
        with suppress(TypeError):  # A stream has no length.
            return self._current is not None and self._current.number == len(self._current.loader)
        return False

    def drawn(self) -> dict[str, list[int]]:
        return {"": self._current.indices} if self._current is not None and self._current.indices else {}

    def drawn_in_evaluation(self, dataloader_idx: int) -> tuple[Any, list[int]]:
        return None, []

    def evaluation_loaders(self) -> list[tuple[Any, float]]:
        return []

    def worker_seed(self, loader: object) -> int | None:
        return self._indices.worker_seed(loader)

    def reordered_sampler(self, loader: object) -> str | None:
        return None

    def inner_indices(self, sampler: object) -> list[Any] | None:
        return None
