"""Finds a stream that every rank reads whole, each in an order of its own."""

import math
import zlib
from functools import partial

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from typing_extensions import override

from lightning_nanwatch.capture.drawn_indices import stream_batch_size
from lightning_nanwatch.capture.step import MicroBatch, Step
from lightning_nanwatch.checks.data_split.judge_datasets import same_stream
from lightning_nanwatch.checks.data_split.sample_hashes import Column, fields_of, row_hashes
from lightning_nanwatch.engine.check import Check, Context
from lightning_nanwatch.records.incident import Incident

_SAMPLES = 1 << 16  # Each rank hashes this many first samples, in at most `_BATCHES` batches.
_BATCHES = 2000
_RANKS_IN_FULL = 8  # More ranks than this post only a share of their hashes.


def _is_stream(loader: object) -> bool:
    return isinstance(loader.dataset if isinstance(loader, DataLoader) else loader, IterableDataset)


class StreamCheck(Check):
    """Reports ``duplicate_data``, once, from the beginning of the first epoch."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sizes: dict[str, int] = {}  # This has each stream's batch size, or 0 if its loader states none.
        self._columns: dict[str, Column] = {}
        self._batches = 0
        self._post = self.responder.topic("the streams", self._judge)

    @override
    def epoch_start(self) -> None:
        if self.group.progress.passes == 1:
            loaders = self.loop.data.loaders.items()
            self._sizes = {path: stream_batch_size(loader) for path, loader in loaders if _is_stream(loader)}

    @override
    def batch_start(self, step: Step) -> None:
        if not self._sizes:
            return
        for prefix, size in self._sizes.items():
            if (field := _largest_field(step.micro_batches[-1], size, prefix)) is not None:
                if prefix not in self._columns:
                    self._columns[prefix] = Column(_SAMPLES, field.device)
                self._columns[prefix].extend(row_hashes(field))
        self._batches += 1
        if self._batches == _BATCHES or any(each.is_full for each in self._columns.values()):
            self.epoch_end()

    @override
    def epoch_end(self) -> None:
        if self._sizes:
            columns, self._columns, self._sizes = self._columns, {}, {}
            if not self.responder.is_known("duplicate_data"):
                self._post(partial(self._read, columns))

    def _read(self, columns: dict[str, Column]) -> dict[str, list[float]]:
        """With many ranks, each keeps the same share of all hashes, so that a sample is kept everywhere or nowhere."""
        stride = max(1, self.group.world_size // _RANKS_IN_FULL)

        def is_kept(value: float) -> bool:
            return math.isfinite(value) and zlib.crc32(value.hex().encode()) % stride == 0

        return {path: list(filter(is_kept, column.read())) for path, column in columns.items()}

    def _judge(self, seen: dict[int, dict[str, list[float]]]) -> Incident | None:
        shards = {rank: seen[rank] for rank in self.group.shard_ranks() if rank in seen}
        for path in next(iter(shards.values()), {}):
            if found := same_stream({rank: each.get(path, []) for rank, each in shards.items()}):
                return found
        return None


def _largest_field(micro: MicroBatch, size: int, prefix: str) -> Tensor | None:
    """A smaller field may be a running number, which is alike on all ranks whatever the data. Of equals, the first."""
    fields = fields_of(micro.batch, size or micro.size, prefix)
    return max(fields.values(), key=torch.numel, default=None)
