"""Finds a stream that every rank reads whole, each in an order of its own."""

import math
import zlib
from functools import partial

from torch.utils.data import DataLoader, IterableDataset

from lightning_nanwatch.capture.drawn_indices import stream_batch_size
from lightning_nanwatch.capture.events import BatchStarted, EpochEnded, EpochStarted, on_event
from lightning_nanwatch.capture.loop import Data
from lightning_nanwatch.capture.view import View
from lightning_nanwatch.checks.data_split.judge_datasets import same_stream
from lightning_nanwatch.checks.data_split.sample_hashes import Column, fields_of, row_hashes
from lightning_nanwatch.engine.capabilities import Epochs
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.incident import Incident

_SAMPLES = 1 << 16  # Each rank hashes this many first samples, in at most `_BATCHES` batches.
_BATCHES = 2000
_MOST_FIELDS = 4
_RANKS_IN_FULL = 8  # More ranks than this post only a share of their hashes.


def _is_stream(loader: object) -> bool:
    return isinstance(loader.dataset if isinstance(loader, DataLoader) else loader, IterableDataset)


class StreamCheck(Check):
    """Reports ``duplicate_data``, once, from the beginning of the first epoch."""

    requires = (View, Data, Epochs)
    needs_peers = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sizes: dict[str, int] = {}  # This has each stream's batch size, or 0 if its loader states none.
        self._columns: dict[str, dict[str, Column]] = {}  # For each stream, this has a column for each field.
        self._batches = 0
        self._post = self.responder.topic("the streams", self._judge)

    @on_event
    def _epoch_start(self, event: EpochStarted) -> None:
        if self.group.progress.passes == 1:
            loaders = self.loop.get(Data).loaders.items()
            self._sizes = {path: stream_batch_size(loader) for path, loader in loaders if _is_stream(loader)}

    @on_event
    def _batch_start(self, event: BatchStarted) -> None:
        if not self._sizes:
            return
        for prefix, size in self._sizes.items():
            micro = event.step.micro_batches[-1]
            fields = fields_of(micro.batch, size or micro.size, prefix)
            if prefix not in self._columns:
                largest = sorted(fields, key=lambda path: -fields[path].numel())[:_MOST_FIELDS]
                self._columns[prefix] = {path: Column(_SAMPLES, fields[path].device) for path in largest}
            columns = self._columns[prefix]
            if columns.keys() <= fields.keys():
                for path, column in columns.items():
                    column.extend(row_hashes(fields[path]))
        self._batches += 1
        is_full = any(each.is_full for columns in self._columns.values() for each in columns.values())
        if self._batches == _BATCHES or is_full:
            self._compare()

    @on_event
    def _epoch_end(self, event: EpochEnded) -> None:
        self._compare()

    def _compare(self) -> None:
        if self._sizes and not self.responder.is_known("duplicate_data"):
            self._post(partial(self._read, self._columns))
        self._columns = {}
        self._sizes = {}

    def _read(self, columns: dict[str, dict[str, Column]]) -> dict[str, list[float]]:
        """With many ranks, each keeps the same share of all hashes, so that a sample is kept everywhere or nowhere."""
        stride = max(1, self.group.world_size // _RANKS_IN_FULL)

        def is_kept(value: float) -> bool:
            return math.isfinite(value) and zlib.crc32(value.hex().encode()) % stride == 0

        return {path: list(filter(is_kept, _sample_hashes(each))) for path, each in columns.items()}

    def _judge(self, seen: dict[int, dict[str, list[float]]]) -> Incident | None:
        shards = {rank: seen[rank] for rank in self.group.shard_ranks() if rank in seen}
        for path in next(iter(shards.values()), {}):
            if found := same_stream({rank: each.get(path, []) for rank, each in shards.items()}):
                return found
        return None


def _sample_hashes(columns: dict[str, Column]) -> list[float]:
    """One number for each sample. Any one field may be alike on all ranks by design, as a calendar or a counter is.

    A field that never changes is left out, since it may hold the rank.
    """
    varying = [values for each in columns.values() if len(set(values := each.read())) > 1]
    return [sum(value * math.cos(at) for at, value in enumerate(row)) for row in zip(*varying, strict=True)]
