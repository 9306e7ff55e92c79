"""Compares what different ranks get for one dataset index, as the first epochs hand it from rank to rank."""

import os
from collections.abc import Sized

import torch
from torch import Tensor

from lightning_nanwatch.capture.events import BatchStarted, EpochEnded, EpochStarted, on_event
from lightning_nanwatch.capture.loop import Data
from lightning_nanwatch.capture.step import MicroBatch
from lightning_nanwatch.capture.view import View
from lightning_nanwatch.checks.data_split import sampler_facts
from lightning_nanwatch.checks.data_split.judge_datasets import Labels, different_labels
from lightning_nanwatch.checks.data_split.sample_hashes import Column, fields_of, row_hashes
from lightning_nanwatch.engine.capabilities import Epochs
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.redaction import redact
from lightning_nanwatch.utils.batches import leaves

_EPOCHS = 3
_INDICES_PER_RANK = 64  # About this many indices are followed for each rank. They are evenly spaced in the dataset.
_ROOM = 4 * _INDICES_PER_RANK
_MOST_FIELDS = 8


class LabelCheck(Check):
    """Reports ``split_mismatch``. It keeps a few numbers of the batches that the loop has fetched anyway."""

    requires = (View, Data, Epochs)
    needs_peers = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._strides: dict[str, int] = {}
        self._numbers: dict[str, tuple[list[int], Column]] = {}
        self._labels: dict[str, Labels] = {}
        self._post = self.responder.topic("the labels", _judge)

    @on_event
    def _epoch_start(self, event: EpochStarted) -> None:
        wanted = _INDICES_PER_RANK * self.group.world_size
        self._strides = {}
        for path, loader in self.loop.get(Data).loaders.items() if self.group.progress.passes <= _EPOCHS else ():
            # Lightning's wrapper around a sampler of the user's is a DistributedSampler too.
            if sampler_facts.distributed_sampler(loader) and isinstance(getattr(loader, "dataset", None), Sized):
                self._strides[path] = len(loader.dataset) // wanted + 1

    @on_event
    def _batch_start(self, event: BatchStarted) -> None:
        micro = event.step.micro_batches[-1]
        for prefix, stride in self._strides.items():
            drawn = micro.drawn.get(prefix, [])
            if followed := {position: index for position, index in enumerate(drawn) if index % stride == 0}:
                self._note_numbers(micro, prefix, followed)
                self._note_texts(micro, prefix, followed)

    def _note_numbers(self, micro: MicroBatch, prefix: str, followed: dict[int, int]) -> None:
        fields = fields_of(micro.batch, len(micro.drawn[prefix]), prefix)
        for path in _inputs(fields):  # A rank may keep augmentations of its own.
            del fields[path]

        for path, field in list(fields.items())[:_MOST_FIELDS]:
            if path not in self._numbers:
                self._numbers[path] = [], Column(_ROOM, field.device)
            indices, column = self._numbers[path]
            if not column.is_full:
                indices += followed.values()
                column.extend(row_hashes(torch.stack([field[position] for position in followed])))

    def _note_texts(self, micro: MicroBatch, prefix: str, followed: dict[int, int]) -> None:
        for path, leaf in leaves(micro.batch, skims=True):
            is_text = isinstance(leaf, (list, tuple)) and len(leaf) == len(micro.drawn[prefix]) and type(leaf[0]) is str
            if is_text and path.startswith(prefix) and len(self._labels.setdefault(path, [])) < _EPOCHS * _ROOM:
                # Nodes may mount the same files in different places.
                texts = {index: os.path.basename(redact(str(leaf[at])[:4096]))[-80:] for at, index in followed.items()}
                self._labels[path] += texts.items()

    @on_event
    def _epoch_end(self, event: EpochEnded) -> None:
        passes = self.group.progress.passes
        if passes > _EPOCHS:
            return
        numbers = self._numbers
        self._numbers = {}
        for path, (indices, column) in numbers.items():
            self._labels.setdefault(path, []).extend(zip(indices, column.read(), strict=False))
        if self.loop.get(Data).takes_turns:
            self._labels = {}
        if passes > 1:
            self._post(lambda: {path: list(each) for path, each in self._labels.items()})


def _inputs(fields: dict[str, Tensor]) -> set[str]:
    """The largest field that holds no classes or tokens, and the other views of it."""
    dense = {path: each for path, each in fields.items() if each.is_floating_point() or each.dtype == torch.uint8}
    if not dense:
        return set()
    largest = max(dense, key=lambda path: dense[path].numel())
    is_image = {path: each.ndim > 2 for path, each in dense.items()}
    is_view = {path: each.shape == dense[largest].shape and each[0].numel() > 1 for path, each in dense.items()}
    return {path for path in dense if path == largest or is_image[path] or is_view[path]}


def _judge(seen: dict[int, dict[str, Labels]]) -> Incident | None:
    for path in dict.fromkeys(path for each in seen.values() for path in each):
        if found := different_labels(path, {rank: each[path] for rank, each in seen.items() if path in each}):
            return found
    return None
