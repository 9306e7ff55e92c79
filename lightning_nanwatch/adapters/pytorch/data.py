"""Finds out which ``DataLoader`` a step's batch came from, by watching every loader while the guard is open."""

import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch.utils.data import DataLoader

from lightning_nanwatch.capture.drawn_indices import latest_indices, recording_iterator
from lightning_nanwatch.capture.loop import Data
from lightning_nanwatch.compat.loaders import MAKE_ITERATOR, batches_yielded, iterator_class
from lightning_nanwatch.records.internal_errors import InternalErrors
from lightning_nanwatch.utils.batches import UnreadableBatchError, tensors_of
from lightning_nanwatch.utils.patches import Patches


@dataclass
class _Fetch:
    """The latest batch of one loader, and how many it has given since the last step."""

    loader: weakref.ref[DataLoader]
    indices: list[int]
    number: int
    memory: tuple[int, int]  # This is the address and the size of the batch's first tensor.
    count: int
    seconds: float
    iterator: weakref.ref[Any]


def _memory(batch: object) -> tuple[int, int]:
    """Both are 0 for a batch with no tensor on the host."""
    with suppress(UnreadableBatchError, RuntimeError):
        return next(((each.data_ptr(), each.numel()) for _, each in tensors_of(batch) if each.is_cpu), (0, 0))
    return 0, 0


class PlainData(Data):
    """A batch has indices only while its loader gives exactly one batch for each step."""

    may_reorder = False

    def __init__(self, patches: Patches) -> None:
        self._fetches: dict[int, _Fetch] = {}
        self._owners: WeakKeyDictionary[Any, Callable[[], DataLoader | None]] = WeakKeyDictionary()
        self._current: _Fetch | None = None
        self._read_ahead: WeakSet[DataLoader] = WeakSet()
        self.on_fetch: Callable[[], None] = lambda: None
        self.on_end: Callable[[], None] = lambda: None  # The loop over the latest step's loader has ended.
        self._noting = InternalErrors().tolerated("follow the loaders", "Samples get no dataset index.")
        with self._noting:
            patches.wrap_on_class(DataLoader, MAKE_ITERATOR, self._make_iterator)
            patches.wrap_on_class(iterator_class(), "__next__", self._fetch)

    def _make_iterator(self, make: Callable[[DataLoader], Any], loader: DataLoader) -> Any:
        iterator = recording_iterator(make, loader)
        # A loader with persistent workers holds its iterator, and any other may be held by nothing else.
        self._owners[iterator] = weakref.ref(loader) if loader.persistent_workers else lambda: loader
        return iterator

    def _fetch(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        began = time.perf_counter()
        try:
            batch = fetch(iterator)
        except StopIteration:
            self._note_end(weakref.ref(iterator))
            raise
        if (owner := self._owners.get(iterator)) is not None and (loader := owner()) is not None:
            with self._noting:
                self._note_fetch(loader, iterator, batch, time.perf_counter() - began)
            self.on_fetch()
        return batch

    def _note_fetch(self, loader: DataLoader, iterator: Any, batch: object, seconds: float) -> None:
        earlier = self._fetches.pop(id(loader), None)
        count = earlier.count + 1 if earlier else 1
        indices = latest_indices(iterator)
        number = batches_yielded(iterator)
        watched = weakref.ref(iterator, self._note_end)  # A `break` frees the iterator.
        self._fetches[id(loader)] = _Fetch(
            weakref.ref(loader), indices, number, _memory(batch), count, seconds, watched
        )

    def _note_end(self, iterator: weakref.ref[Any]) -> None:
        if self.shows_end and self._current is not None and self._current.iterator == iterator:
            self.on_end()

    @property
    def shows_end(self) -> bool:
        """Whether the end of the loop over this loader will be seen. A first batch may be its iterator's only one."""
        return self._current is not None and self._current.number > 1

    def begin(self, batch: object) -> None:
        """Work out which fetch this batch came from."""
        fetches = [(each, loader) for each in self._fetches.values() if (loader := each.loader()) is not None]
        self._fetches = {}
        address, size = _memory(batch)
        same = [each for each, _ in fetches if address and each.memory[0] == address]
        for each in same:
            each.indices = each.indices if each.memory[1] == size else []  # The step may get only a part of the batch.
        single = [each for each, loader in fetches if each.count == 1 and loader not in self._read_ahead]
        # A loader that has given two batches before its first step is being read ahead.
        self._read_ahead.update(loader for each, loader in fetches if not same and 1 < each.count == each.number)
        self.may_reorder = bool(address) and not same
        is_of_several = len(single) > 1  # The step's batch may be made of several loaders' batches.
        self._current = None if is_of_several else next(reversed(same or single), None)

    @property
    def loaders(self) -> dict[str, Any]:
        loader = None if self._current is None else self._current.loader()
        return {} if loader is None else {"": loader}

    @property
    def seconds(self) -> float:
        """How long the loop has waited for the current batch."""
        return self._current.seconds if self._current is not None else 0.0

    @property
    def starts_epoch(self) -> bool:
        return self._current is not None and self._current.number == 1

    @property
    def ends_epoch(self) -> bool:
        with suppress(TypeError, KeyError):  # A stream has no length.
            return self._current is not None and self._current.number == len(self.loaders[""])
        return False

    def drawn(self) -> dict[str, list[int]]:
        return {"": self._current.indices} if self._current and self._current.indices and self.loaders else {}
