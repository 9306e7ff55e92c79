"""Finds out which ``DataLoader`` a step's batch came from, by watching every loader.

A batch is known by its memory. A copy on the device is taken for the only batch that has been fetched since the last
one. If several have been, only their contents can tell, and comparing those is left until a step fails.
"""

import inspect
import math
import time
import weakref
from collections.abc import Callable, Iterable, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from lightning_nanwatch.capture.drawn_indices import latest_indices, recording_iterator
from lightning_nanwatch.capture.loop import Data
from lightning_nanwatch.compat.loaders import MAKE_ITERATOR, batches_yielded, iterator_class, worker_seed
from lightning_nanwatch.compat.tensors import storage_key
from lightning_nanwatch.engine.capabilities import Epochs
from lightning_nanwatch.records.internal_errors import InternalErrors
from lightning_nanwatch.records.user_code import own_frame
from lightning_nanwatch.utils.batches import UnreadableBatchError, own_containers, tensors_of
from lightning_nanwatch.utils.patches import Patches
from lightning_nanwatch.utils.tensors import is_plain

# Batches that no step has taken are kept within these limits. A worker's tensor holds a file descriptor.
_MOST_BYTES = 64 << 20
_MOST_TENSORS = 128
_ALWAYS_KEPT = 2


@dataclass(eq=False)
class Reading:
    """One pass over a loader."""

    loader: Callable[[], DataLoader | None]
    made_at: object  # This is the user's line that has asked for the iterator.
    seed: int
    calls_before: int  # The script had made this many calls of modules as the pass began.
    is_for_loop: bool = False  # One line both makes the iterator and draws from it, so a `break` frees it.
    has_ended: bool = False
    has_fed: bool = False
    fetched: int = 0
    length: float | None = None


@dataclass(eq=False)
class Fetch:
    reading: Reading
    number: int
    indices: list[int]
    seconds: float
    batch: Any = None
    tensors: list[Tensor] = field(default_factory=list)
    copies: list[weakref.ref[Tensor]] = field(default_factory=list)  # These are on the device.

    def shares(self, memory: set[object]) -> int:
        copies = [each for ref in self.copies if (each := ref()) is not None]
        return len(memory & _memory([*self.tensors, *copies]))


def plain_tensors(value: object) -> list[Tensor]:
    with suppress(UnreadableBatchError):
        return [each for _, each in tensors_of(value, skims=True) if is_plain(each)]
    return []


def _memory(tensors: Iterable[Tensor]) -> set[object]:
    """The storage of each tensor, and its place there. Batches that are views of one dataset differ only in that."""
    return {key for each in tensors for key in (storage_key(each), (storage_key(each), each.storage_offset()))}


def _users_line() -> object:
    """A generator of the user's may keep its iterator after the loop, so it has no line."""
    frame = own_frame()
    is_plain_code = frame is not None and not frame.f_code.co_flags & inspect.CO_GENERATOR
    return (id(frame.f_code), frame.f_lineno) if frame is not None and is_plain_code else None


class PlainData(Data, Epochs):
    """``take`` says which batch a step has got. The *main* pass is the one by which epochs are counted."""

    may_reorder = False
    shows_all_loaders = False
    batches_per_step = 1

    def __init__(self, patches: Patches, is_on: Callable[[], bool] = lambda: True) -> None:
        self._is_on = is_on
        self._readings: WeakKeyDictionary[Any, Reading] = WeakKeyDictionary()
        self._read_ahead: WeakSet[DataLoader] = WeakSet()
        self._waiting: list[Fetch] = []
        self._latest: list[weakref.ref[Fetch]] = []
        self._taken: Fetch | None = None  # A second backward pass may use this batch again.
        self.main: Reading | None = None
        #: This is the batch of the latest step, if that is certain and no earlier step has had it.
        self.current: Fetch | None = None
        #: Otherwise it may be one of these.
        self.candidates: list[Fetch] = []
        self.is_taken_again = False  # The loop has fetched no other batch for the latest step.
        self.module_calls = 0
        #: This wraps each fetch.
        self.around_fetch: Callable[[Callable[[], Any]], Any] = lambda fetch: fetch()
        #: This is told that the main pass is over, and whether the step has had all of its batches.
        self.on_end: Callable[[bool], None] = lambda is_complete: None
        self._noting = InternalErrors().tolerated("follow the loaders", "Samples get no dataset index.")
        with self._noting:
            patches.wrap_on_class(DataLoader, MAKE_ITERATOR, self.make_iterator)
            patches.wrap_on_class(iterator_class(), "__next__", self._fetch)

    def make_iterator(self, make: Callable[[DataLoader], Any], loader: DataLoader) -> Any:
        if not self._is_on():
            return make(loader)
        iterator = recording_iterator(make, loader)
        with self._noting:
            self._begin(iterator, weakref.ref(loader))
            if not loader.persistent_workers:  # Such a loader holds its iterator. Nothing else may hold any other.
                weakref.finalize(iterator, self._note_freed, self._readings[iterator], loader).atexit = False
        return iterator

    def _begin(self, iterator: Any, loader: Callable[[], DataLoader | None]) -> Reading:
        self._readings[iterator] = reading = Reading(loader, _users_line(), worker_seed(iterator), self.module_calls)
        return reading

    def _note_freed(self, reading: Reading, _: DataLoader) -> None:
        self._note_end(reading, is_exhausted=False)

    def _note_end(self, reading: Reading, is_exhausted: bool) -> None:
        if reading.has_ended:
            return
        reading.has_ended = True
        if self.module_calls > reading.calls_before and not reading.has_fed:  # This was an evaluation.
            self._waiting = [each for each in self._waiting if each.reading is not reading]
        if reading is self.main and (is_exhausted or reading.fetched > 1):
            self.on_end(is_exhausted and not self._is_read_ahead(reading))

    def _is_read_ahead(self, reading: Reading) -> bool:
        return (loader := reading.loader()) is not None and loader in self._read_ahead

    def _fetch(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        if (reading := self._readings.get(iterator)) is None or not self._is_on():
            return fetch(iterator)
        if self._taken is not None and self._taken.reading is reading and not self._is_read_ahead(reading):
            self._taken = None
        began = time.perf_counter()
        try:
            batch = self.around_fetch(lambda: fetch(iterator))
        except StopIteration:
            self._note_end(reading, is_exhausted=True)
            raise
        with self._noting:
            self._note_fetch(reading, iterator, batch, time.perf_counter() - began)
        return batch

    def _note_fetch(self, reading: Reading, iterator: Any, batch: object, seconds: float) -> None:
        number = batches_yielded(iterator)
        if number <= reading.fetched:  # Persistent workers have begun again.
            self._note_end(reading, is_exhausted=False)
            reading = self._begin(iterator, reading.loader)
            reading.made_at = None
        if not reading.fetched and (loader := reading.loader()) is not None and not loader.persistent_workers:
            reading.is_for_loop = reading.made_at is not None and reading.made_at == _users_line()
        reading.fetched = number
        fetch = Fetch(reading, number, latest_indices(iterator), seconds)
        with suppress(UnreadableBatchError):
            fetch.batch = own_containers(batch)
            fetch.tensors = plain_tensors(fetch.batch)
        self._waiting = _within_limits([*self._waiting, fetch])
        earlier = [each for each in self._latest[-1:] if (known := each()) is not None and known.reading is reading]
        self._latest = [*earlier, weakref.ref(fetch)]

    def untrained_fetches(self) -> list[Fetch]:
        """The last two batches of the latest pass, unless a step has had one of that pass."""
        return [each for ref in self._latest if (each := ref()) is not None and not each.reading.has_fed]

    @staticmethod
    def fetch_of(tensors: list[Tensor], fetches: list[Fetch]) -> Fetch | None:
        same = _sharing_most(fetches, _memory(tensors))
        return same[0] if len(same) == 1 else None

    def note_copy(self, batch: object, copy: object) -> None:
        """A library has moved this batch to the device."""
        memory = _memory(plain_tensors(batch))
        if fetch := max(reversed(self._waiting), key=lambda each: each.shares(memory), default=None):
            fetch.copies += list(map(weakref.ref, plain_tensors(copy))) if fetch.shares(memory) else []

    def take(self, tensors: list[Tensor]) -> bool:
        """Work out which fetch these inputs came from, and return whether it begins a new main pass."""
        waiting = self._waiting
        same = _sharing_most([*waiting, *filter(None, [self._taken])], _memory(tensors))
        if not same:  # What is left of a pass is stale once its loader has begun the next.
            newest = {each.reading.loader(): each.reading for each in waiting}
            waiting = [each for each in waiting if newest[each.reading.loader()] is each.reading]
        live = [each for each in waiting if not each.reading.has_ended or self._is_read_ahead(each.reading)] or waiting
        for fetch in live[1:]:
            is_before_first_step = not fetch.reading.has_fed and live[0].reading is fetch.reading
            if is_before_first_step and (loader := fetch.reading.loader()) is not None:
                self._read_ahead.add(loader)
        is_only = len(live) == 1 and not self._is_read_ahead(live[0].reading)
        found = same[0] if len(same) == 1 else live[0] if is_only and not same else None
        latest = same[0] if same else next((each for each in live[::-1] if each.reading is live[0].reading), None)
        begins = latest is not None and self._follow(latest.reading)
        self.may_reorder = not same and any(each.is_cpu for each in tensors)
        self.candidates = same or [*live[::-1], *filter(None, [self._taken])]
        is_new = found is not None and found is not self._taken and found.reading is self.main
        self.current = found if is_new else None
        self.is_taken_again = self._taken is not None and (found is self._taken or not waiting)
        self._taken = found or self._taken
        ahead = [each for each in waiting if self._is_read_ahead(each.reading)]
        self._waiting = ahead[ahead.index(found) + 1 :] if found in ahead else ahead
        return begins

    def _follow(self, reading: Reading) -> bool:
        """A script that makes an iterator for each batch has no epochs, and one of two loaders sets them."""
        reading.has_fed = True
        main = self.main
        if main is reading:
            return False
        if main is not None and not main.has_ended and main.loader() is not reading.loader():
            self.takes_turns = True
            return False
        self.main = reading
        return main is not None and (main.fetched > 1 or _length(main) == 1)

    def release(self) -> None:
        """Keep no batch, since the training is over."""
        self.forget_batches()
        self._taken = None
        self._waiting = []

    def release_ended(self) -> None:
        """Keep no batch of a training pass that is over, as after a trial that has raised."""

        def is_over(reading: Reading) -> bool:
            return reading.has_ended and reading.has_fed and not self._is_read_ahead(reading)

        self._waiting = [each for each in self._waiting if not is_over(each.reading)]
        if self._taken is not None and is_over(self._taken.reading):
            self._taken = None

    def forget_batches(self) -> None:
        """The step has kept what it needs of them."""
        self.current = None
        self.candidates = []

    @property
    def shows_end(self) -> bool:
        """Whether the end of the loop over the main pass will be seen."""
        return self.main is not None and self.main.is_for_loop and self.main.fetched > 1 and not self.main.has_ended

    @property
    def ends_epoch(self) -> bool:
        return self.current is not None and self.current.number == self.batches_per_epoch

    @property
    def batches_per_epoch(self) -> float:
        return math.inf if self.main is None else _length(self.main)

    @property
    def loaders(self) -> dict[str, Any]:
        loader = None if self.main is None else self.main.loader()
        return {} if loader is None else {"": loader}

    def drawn(self) -> dict[str, list[int]]:
        return {"": self.current.indices} if self.current and self.current.indices and self.loaders else {}

    def worker_seed(self, loader: object) -> int | None:
        return (
            self.main.seed if self.main is not None and isinstance(loader, DataLoader) and loader.num_workers else None
        )

    def reordered_sampler(self, loader: object) -> None:
        """Nothing replaces a script's sampler."""

    def inner_indices(self, sampler: object) -> None:
        """Nothing wraps it either."""


def _sharing_most(fetches: list[Fetch], memory: set[object]) -> list[Fetch]:
    """Those that share the most memory with a step's inputs. Each loader may have one."""
    shares = [each.shares(memory) for each in fetches]
    most: dict[Reading, int] = {}
    for fetch, count in zip(fetches, shares, strict=True):
        most[fetch.reading] = max(count, most.get(fetch.reading, 1))
    return [each for each, count in zip(fetches, shares, strict=True) if count == most[each.reading]]


def _within_limits(fetches: list[Fetch]) -> list[Fetch]:
    size = 0
    count = 0
    for kept, fetch in enumerate(reversed(fetches)):
        size += sum([each.nbytes for each in fetch.tensors])
        count += len(fetch.tensors) or 1
        if kept >= _ALWAYS_KEPT and (size > _MOST_BYTES or count > _MOST_TENSORS):
            return fetches[-kept:]
    return fetches


def _length(reading: Reading) -> float:
    """A stream is not asked, since a loader that has given its length warns if it then yields more."""
    if reading.length is None:
        reading.length = math.inf
        loader = reading.loader()
        if isinstance(loader, Sized) and not isinstance(loader.dataset, IterableDataset):
            with suppress(TypeError, NotImplementedError):
                reading.length = len(loader)
    return reading.length
