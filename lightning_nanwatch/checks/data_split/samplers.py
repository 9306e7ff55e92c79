"""The parts of ``BatchSplitCheck`` that look at samplers and streams, and not at single batches."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.checks.data_split import judge_samplers, sampler_facts
from lightning_nanwatch.checks.data_split.judge_samplers import Split
from lightning_nanwatch.comm.exchange import Row
from lightning_nanwatch.engine.check import Check, Context
from lightning_nanwatch.records.finding import Finding, findings
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.table import Table
from lightning_nanwatch.utils.fingerprint import batch_hash

_OVERLAP_STEP = 500  # at which an epoch that is still going is judged
_ORDER = 32  # indices by which two epochs' orders are compared


class SamplerCheck(Check):
    """``split_mismatch``, ``repeated_order``, and ``duplicate_data`` that shows in indices or between workers."""

    switches = ("workers_repeat",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._steps = 0
        self._drawn: dict[str, list[int]] = {}
        self._order: list[int] = []
        self._last_epoch: Any = None
        self._workers, self._stream = 0, ""
        self._hashes: list[Tensor] = []
        self._collects_indices = self.group.world_size > 1
        self._post_indices = self.responder.topic("the indices drawn", self._judge_splits)
        self._post_order = self.responder.topic("the order", _judge_order)

    @property
    def _loaders(self) -> dict[str, Any]:
        return self.loop.data.loaders

    @override
    def epoch_start(self) -> None:
        self._order = []
        if self.group.progress.passes == 1:
            streams = [(sampler_facts.stream_workers(loader), path) for path, loader in self._loaders.items()]
            self._workers, self._stream = max(streams, default=(0, ""))

    @override
    def batch_start(self, step: Step) -> None:
        micro = step.micro_batches[-1]
        if self._workers > 1 and micro.batch is not None:
            self._hashes.append(batch_hash(micro.batch, self.group.device, self._stream))
        for path, indices in micro.drawn.items():
            if len(self._order) < _ORDER:
                self._order += indices
            if self._collects_indices:
                self._drawn.setdefault(path, []).extend(indices)

    @override
    def measure(self, step: Step, row: Row) -> None:
        if len(self._hashes) >= self._workers + 2:
            hashes, workers, self._hashes, self._workers = self._hashes, self._workers, [], 0
            row["workers_repeat"] = judge_samplers.workers_repeat(
                torch.stack(hashes).tolist(), workers
            )  # one sync a run

    @override
    def judge(self, step: Step, table: Table) -> Iterator[Finding]:
        self._steps += 1
        if table.high("workers_repeat"):
            yield from findings(judge_samplers.duplicate_workers(table["workers_repeat"].nonzero()[0].tolist()))
        if self._steps == 1 and self.group.world_size > 1:
            yield from findings(self.group.agree("the samplers", self._splits, self._judge_splits))
        if self._steps == _OVERLAP_STEP:
            self._compare_indices()

    def _compare_indices(self) -> None:
        """Each rank posts the indices that it has drawn once: early in a long first epoch, or at its end."""
        if self._collects_indices and self._steps != 1:
            self._post_indices(self._splits)
        self._collects_indices, self._drawn = False, {}

    def _splits(self) -> dict[str, tuple[Split, list[int]]]:
        """For each loader, its sampler's settings and the indices drawn so far."""
        splits = {path: sampler_facts.split_of(loader, self.loop.data) for path, loader in self._loaders.items()}
        return {
            path: (split, sampler_facts.followed(self._loaders[path].dataset, self._drawn.get(path, [])))
            for path, split in splits.items()
            if split is not None
        }

    def _judge_splits(self, seen: dict[int, Any]) -> Incident | None:
        shard_ranks = self.group.shard_ranks()
        for path in seen.get(0, {}):
            loaders = {rank: seen[rank][path] for rank in shard_ranks if path in seen.get(rank, {})}
            splits, drawn = ({rank: each[part] for rank, each in loaders.items()} for part in (0, 1))
            if len(loaders) == len(shard_ranks) and (
                found := judge_samplers.judge_splits(splits) or judge_samplers.judge_overlap(splits, drawn)
            ):
                return found
        return None

    @override
    def epoch_end(self) -> None:
        self._compare_indices()
        if self.group.progress.passes <= 3:
            self._post_order(self._repeats)

    def _repeats(self) -> bool:
        shuffles = [each for each in map(sampler_facts.shuffle_epoch, self._loaders.values()) if each is not None]
        before, self._last_epoch = self._last_epoch, (shuffles, self._order[:_ORDER])
        if before is None or not set(before[0]) & set(shuffles):
            return False
        several, order = len(self._loaders) > 1, self._order[:_ORDER]
        return several or not order or (order == before[1] and order != sorted(order))


def _judge_order(repeats: dict[int, bool]) -> Incident | None:
    ranks = [rank for rank, each in repeats.items() if each]
    return judge_samplers.repeated_order(ranks) if ranks else None


class EvaluationPadding(Check):
    """``padded_eval``, looked for once."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._looked = False
        self._post = self.responder.topic("the padding", self._judge_padding)

    @override
    def evaluation_end(self) -> None:
        if not (self._looked or self.group.progress.is_sanity_check):
            self._looked = True
            self._post(self._padding)

    def _padding(self) -> tuple[int, int] | None:
        found = (sampler_facts.padding(*each) for each in self.loop.data.evaluation_loaders())
        return next(filter(None, found), None)

    def _judge_padding(self, seen: dict[int, Any]) -> Incident | None:
        padded = seen.get(0)
        return (
            judge_samplers.padded_eval(padded[0], padded[1], self.group.world_size)
            if padded and all(seen.values())
            else None
        )
