"""Stands between the script and its loaders: records their batches, replays them, and ends an epoch early."""

import zlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader, get_worker_info

from lightning_nanwatch.compat.loaders import batches_yielded
from lightning_nanwatch.parity.probe.joining import Carrier, Share, is_same, join
from lightning_nanwatch.parity.probe.order import Order, Role
from lightning_nanwatch.parity.probe.trace import CannotCompare, Folder, Reading, Trace
from lightning_nanwatch.records.user_code import calling_line
from lightning_nanwatch.utils.batches import copied, tensors_of

_MOST_BYTES = 1 << 30  # A pass that no module is called on, such as one for the data's mean, ends after this much.


class Cut(StopIteration):
    """A loader ends before its time."""


@dataclass(eq=False)
class Pass:
    key: str  # This is the same in every run.
    loader: DataLoader
    reading: Reading
    calls_before: int
    size: int = 0  # Its batches have had this many bytes.
    has_ended: bool = False


class Feed:
    """``has_enough`` tells that the updates have been made. ``on_batch`` gets the sizes of a batch's shares."""

    def __init__(
        self,
        order: Order,
        trace: Trace,
        source: list[Trace],
        has_enough: Callable[[], bool],
        on_batch: Callable[[list[int]], None],
    ) -> None:
        self.module_calls = 0
        self.latest: Pass | None = None
        self.is_fetching = False
        self._order = order
        self._trace = trace
        self._source = source
        self._has_enough = has_enough
        self._on_batch = on_batch
        self._folder = Folder(order.folder)
        self._length = DataLoader.__len__
        self._turns: Counter[object] = Counter()
        self._loaders: WeakKeyDictionary[Any, DataLoader] = WeakKeyDictionary()
        self._passes: WeakKeyDictionary[Any, Pass] = WeakKeyDictionary()
        self._built_at: WeakKeyDictionary[DataLoader, str] = WeakKeyDictionary()
        self._lent_lengths: WeakKeyDictionary[DataLoader, int] = WeakKeyDictionary()
        self._main: DataLoader | None = None
        self.main_fetches = 0

    def _key(self, kind: str) -> str:
        """Name an event by the user's line, since rank 0 may do more than the others."""
        place = kind, calling_line()
        self._turns[place] += 1
        return f"{zlib.crc32(repr(place).encode()):x}.{self._turns[place]}"

    def note_loader(self, loader: DataLoader) -> None:
        self._built_at[loader] = self._key("loader")

    def length(self, original: Callable[[DataLoader], int], loader: DataLoader) -> int:
        """A script divides its sums by this, so one rank must get the length that goes with the joined batches."""
        own = original(loader)
        key = self._built_at.get(loader, "")
        self._trace.lengths[key] = own
        if self._order.role is not Role.ONE:
            return own
        return self._lent_lengths.get(loader) or (self._source[0].lengths.get(key, own) if key else own)

    def make_iterator(self, make: Callable[[DataLoader], Any], loader: DataLoader) -> Any:
        if self.is_fetching or get_worker_info() is not None:
            return make(loader)
        collate = loader.collate_fn
        loader.collate_fn = Carrier(collate, loader.batch_sampler is not None, self._order.samples)
        try:
            iterator = make(loader)
        finally:
            loader.collate_fn = collate
        self._loaders[iterator] = loader
        return iterator

    def fetch(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        if iterator not in self._loaders or self.is_fetching:
            return batch.batch if isinstance(batch := fetch(iterator), Share) else batch
        if not batches_yielded(iterator):
            self._passes[iterator] = self._begin(self._loaders[iterator])
        current = self._passes[iterator]
        self.is_fetching = True
        try:
            batch, sizes = self._next(current, lambda: fetch(iterator))
        except StopIteration:
            current.has_ended = True
            raise
        finally:
            self.is_fetching = False
        current.reading.sizes.append(sum(sizes))
        self.main_fetches += current.loader is self._main
        self.latest = current
        self._on_batch(sizes)
        return batch

    def _begin(self, loader: DataLoader) -> Pass:
        key = self._key("pass")
        self._trace.readings[key] = reading = Reading(None)
        with suppress(TypeError, NotImplementedError):
            reading.length = self._length(loader)
        return Pass(key, loader, reading, self.module_calls)

    def _next(self, current: Pass, fetch: Callable[[], Share]) -> tuple[Any, list[int]]:
        reading = current.reading
        number = len(reading.sizes)
        is_replayed = self._order.role in (Role.ONE, Role.EVEN) and any(
            current.key in each.readings for each in self._source
        )
        if not is_replayed and self._is_over(current):
            raise Cut
        if not (is_replayed and number):
            share = fetch()
            reading.batch_size = reading.batch_size or share.full_size
        if is_replayed:
            return (self._joined if self._order.role is Role.ONE else self._evened)(current, number)
        current.size += sum(each.numel() * each.element_size() for _, each in tensors_of(share.batch))
        if self._order.role is Role.RANKS:
            try:
                self._folder.save(
                    share._replace(batch=copied(share.batch)), "share", current.key, number, self._trace.rank
                )
            except Exception as error:
                raise CannotCompare(f"a batch cannot be saved for the run on one rank ({error})") from error
        return share.batch, [share.size]

    def _is_over(self, current: Pass) -> bool:
        if current.reading.is_training:
            return self._has_enough()
        is_long = len(current.reading.sizes) >= self._order.validation_batches
        return is_long and (self.module_calls > current.calls_before or current.size > _MOST_BYTES)

    def _joined(self, current: Pass, number: int) -> tuple[Any, list[int]]:
        theirs = {each.rank: each.readings[current.key] for each in self._source if current.key in each.readings}
        places = sorted((at, rank) for rank, each in theirs.items() for at in range(len(each.sizes)))
        first = next(iter(theirs.values()))
        # Accelerate can have rank 0 read the batches of all ranks.
        count = (self._order.shares_per_batch or len(self._source) * (len(theirs) == 1)) * first.is_training
        places = (
            places[number * count : (number + 1) * count] if count else [each for each in places if each[0] == number]
        )
        if first.length is not None:
            self._lent_lengths[current.loader] = -(-first.length * len(theirs) // (count or len(theirs)))
        if not places:
            raise Cut
        shares = [Folder(self._order.source or "").load("share", current.key, *each) for each in places]
        is_unsharded = len(shares) > 1 and all(is_same(each.batch, shares[0].batch) for each in shares[1:])
        current.reading.is_same_on_all_ranks = is_unsharded and (current.reading.is_same_on_all_ranks or not number)
        if current.reading.is_same_on_all_ranks and not first.is_training:
            del shares[1:]
        batch, padded = join(shares, current.loader.collate_fn)
        for place, each in zip(places, padded or (), strict=False):
            self._folder.save(copied(each), "padded", current.key, *place)
            self._trace.has_padded = True
        return batch, [each.size for each in shares]

    def _evened(self, current: Pass, number: int) -> tuple[Any, list[int]]:
        place = current.key, number, self._trace.rank
        source, reference = Folder(self._order.source or ""), Folder(self._order.reference or "")
        if not source.has("share", *place):
            raise Cut
        share = source.load("share", *place)
        return reference.load("padded", *place) if reference.has("padded", *place) else share.batch, [share.size]

    @property
    def is_feeding(self) -> bool:
        """Whether a call of the model that comes now is on a loader's batch."""
        latest = self.latest
        return latest is not None and (latest.reading.is_training or not self._is_spent(latest))

    def _is_spent(self, current: Pass) -> bool:
        return current.has_ended and self.module_calls > current.calls_before

    @property
    def is_in_loop(self) -> bool:
        """Whether what is logged now is about one batch."""
        return self.latest is None or not self.latest.has_ended

    def note_backward(self) -> None:
        """The passes that are open are those that the script trains on."""
        if (latest := self.latest) is None:
            return
        for each in (latest, *(each for each in self._passes.values() if each.reading.sizes and not each.has_ended)):
            each.reading.is_training = True
        if self._main is None:
            self._main = latest.loader
            self._trace.main = latest.key
            self.main_fetches = len(latest.reading.sizes)
