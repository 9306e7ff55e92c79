"""Checks the samplers and iterable datasets of the loaders."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_nanwatch.capture.events import (
    BatchStarted,
    EpochEnded,
    EpochStarted,
    EvaluationEnded,
    FindingsDue,
    ModelsChanged,
    on_event,
)
from lightning_nanwatch.capture.loop import Data
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.view import View
from lightning_nanwatch.checks.data_split import judge_samplers, sampler_facts
from lightning_nanwatch.checks.data_split.judge_samplers import Split
from lightning_nanwatch.comm.exchange import Row
from lightning_nanwatch.engine.capabilities import Epochs, Evaluation
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.finding import Finding, findings
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.table import Table
from lightning_nanwatch.utils.fingerprint import batch_hash

_OVERLAP_STEP = 500  # An epoch that is still going at this step has its indices compared then.
_HELD_STEPS = 8  # A script has this long to show that its ranks have only begun with different loaders.
_ORDER = 32  # Two epochs' orders are compared by this many indices.
_ORDERED_EPOCHS = 3


class SamplerCheck(Check):
    """Reports ``split_mismatch``, ``repeated_order``, and ``duplicate_data`` in indices or between workers."""

    requires = (View, Data, Epochs)
    switches = ("workers_repeat", "takes_turns")

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._data = self.loop.get(Data)
        self._steps = 0
        self._drawn: dict[str, list[int]] = {}
        self._sizes: dict[str, int] = {}
        self._order: list[int] = []
        self._shuffles: list[object] = []
        self._last_epoch: tuple[list[object], list[int]] | None = None
        self._has_new_model = False
        self._held: Incident | None = None
        self._workers = 0
        self._stream = ""
        self._hashes: list[Tensor] = []
        self._collects_indices = self.group.world_size > 1
        self._post_indices = self.responder.topic("the indices drawn", self._judge_splits)
        self._post_order = self.responder.topic("the order", judge_samplers.repeated_order)

    @property
    def _loaders(self) -> dict[str, Any]:
        return self._data.loaders

    @on_event
    def _epoch_start(self, event: EpochStarted) -> None:
        self._order = []
        if self._has_new_model:  # It may well get its batches in the same order as the last one.
            self._has_new_model = False
            self._last_epoch = None
        if self.group.progress.passes <= _ORDERED_EPOCHS:
            self._shuffles = list(filter(None, map(sampler_facts.shuffle_epoch, self._loaders.values())))
        if self.group.progress.passes == 1:
            streams = [(sampler_facts.stream_workers(loader), path) for path, loader in self._loaders.items()]
            self._workers, self._stream = max(streams, default=(0, ""))

    @on_event
    def _batch_start(self, event: BatchStarted) -> None:
        micro = event.step.micro_batches[-1]
        if self._workers > 1 and micro.batch is not None:
            self._hashes.append(batch_hash(micro.batch, self.group.device, self._stream))
        for path, indices in micro.drawn.items():
            if len(self._order) < _ORDER:
                self._order += indices
            if self._collects_indices:
                self._drawn.setdefault(path, []).extend(indices)
                self._sizes[path] = max(len(indices), self._sizes.get(path, 0))

    @override
    def measure(self, step: Step, row: Row) -> None:
        row["takes_turns"] = self._data.takes_turns
        if len(self._hashes) >= self._workers + 2:
            values = torch.stack(self._hashes).tolist()  # This host sync happens once in a run.
            row["workers_repeat"] = judge_samplers.workers_repeat(values, self._workers)
            self._hashes = []
            self._workers = 0

    @override
    def judge(self, step: Step, table: Table) -> Iterator[Finding]:
        self._steps += 1
        if table.high("workers_repeat"):
            yield from findings(judge_samplers.duplicate_workers(table["workers_repeat"].nonzero()[0].tolist()))
        if self._steps == 1 and self.group.world_size > 1:
            self._held = self.group.agree("the samplers", self._splits, self._judge_splits)
        if self._held is not None:
            if not self._may_wait(self._held.kind):
                yield from self._release(FindingsDue())
            elif table.high("takes_turns"):
                self._held = None
            elif self._steps >= _HELD_STEPS or table.high("last"):
                yield from self._release(FindingsDue())
        if self._steps == _OVERLAP_STEP:
            self._compare_indices()

    def _may_wait(self, kind: str) -> bool:
        """Ranks that seem to disagree about one loader may each have drawn from another of several.

        A fatal kind does not wait, because it must stop the run before its first update.
        """
        return kind == "split_mismatch" and not self._data.shows_all_loaders and kind not in self.context.options.fatal

    @on_event
    def _release(self, event: FindingsDue) -> Iterator[Finding]:
        held = self._held
        self._held = None
        yield from findings(held)

    def _compare_indices(self) -> None:
        """Post the indices that this rank has drawn. This happens once, in the first epoch or at its end."""
        if self._collects_indices and self._steps != 1:
            self._post_indices(self._splits)
        self._collects_indices = False
        self._drawn = {}

    def _splits(self) -> dict[str, tuple[Split, list[int]]]:
        """Return each loader's sampler settings, and the indices that it has drawn so far."""
        if self._data.takes_turns:
            return {}
        splits = {path: sampler_facts.split_of(loader, self.loop.get(Epochs)) for path, loader in self._loaders.items()}
        return {
            path: (
                replace(split, batch_size=self._sizes.get(path, 0)),
                sampler_facts.compared_indices(self._loaders[path].dataset, self._drawn.get(path, [])),
            )
            for path, split in splits.items()
            if split is not None
        }

    def _judge_splits(self, seen: dict[int, dict[str, tuple[Split, list[int]]]]) -> Incident | None:
        shard_ranks = self.group.shard_ranks()
        for path in seen.get(0, {}):
            loaders = {rank: seen[rank][path] for rank in shard_ranks if path in seen.get(rank, {})}
            if len(loaders) < len(shard_ranks):
                continue
            splits = {rank: split for rank, (split, _) in loaders.items()}
            drawn = {rank: indices for rank, (_, indices) in loaders.items()}
            if found := judge_samplers.judge_splits(splits) or judge_samplers.judge_overlap(splits, drawn):
                return found
        return None

    @on_event
    def _epoch_end(self, event: EpochEnded) -> None:
        self._compare_indices()
        if self.group.progress.passes <= _ORDERED_EPOCHS:
            self._post_order(self._repeats)

    @on_event
    def _note_model(self, event: ModelsChanged) -> None:
        self._has_new_model |= event.has_joined

    def _repeats(self) -> bool:
        shuffles = self._shuffles
        order = self._order[:_ORDER]
        before = self._last_epoch
        self._last_epoch = shuffles, order
        if before is None or not set(before[0]) & set(shuffles):
            return False
        is_repeated = order == before[1] and order != sorted(order)
        return is_repeated or len(self._loaders) > 1 or not order


class EvaluationPadding(Check):
    """Reports ``padded_eval``, from the first evaluation that is not the sanity check."""

    requires = (Evaluation,)
    needs_peers = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._looked = False
        self._post = self.responder.topic("the padding", self._judge_padding)

    @on_event
    def _evaluation_end(self, event: EvaluationEnded) -> None:
        if not (self._looked or self.group.progress.is_sanity_check):
            self._looked = True
            self._post(self._padding)

    def _padding(self) -> tuple[int, int] | None:
        found = (sampler_facts.padding(*each) for each in self.loop.get(Evaluation).loaders())
        return next(filter(None, found), None)

    def _judge_padding(self, seen: dict[int, tuple[int, int] | None]) -> Incident | None:
        if (padded := seen.get(0)) and all(seen.values()):
            return judge_samplers.padded_eval(*padded, self.group.world_size)
        return None
