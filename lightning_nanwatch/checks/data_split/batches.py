"""Compares the contents, form and size of the ranks' batches."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from typing_extensions import override

from lightning_nanwatch.batchnorm.layers import unsynced_layers
from lightning_nanwatch.capture.drawn_indices import stream_batch_size
from lightning_nanwatch.capture.events import EpochStarted, Failed, on_event
from lightning_nanwatch.capture.loop import Data
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.view import View
from lightning_nanwatch.checks.data_split import judge_batches, judge_samplers, sampler_facts
from lightning_nanwatch.comm.exchange import Row
from lightning_nanwatch.engine.capabilities import Epochs
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.console import logger
from lightning_nanwatch.records.finding import Finding, findings
from lightning_nanwatch.records.table import Table
from lightning_nanwatch.reporting.message import split_table, updates_line
from lightning_nanwatch.utils.batches import possible_sizes, structure
from lightning_nanwatch.utils.fingerprint import batch_hash, text_hash

# Each loader's contents are compared at 6 steps in every 500, counted from the start of the epoch.
_SAMPLED = 6
_PERIOD = 500


class BatchCheck(Check):
    requires = (View, Data, Epochs)
    columns = ("data", "structure", "random", "smallest")
    switches = ("hashed", "is_of_model")

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._minimum = context.options.min_batch_size
        self._shard_ranks = self.group.shard_ranks()
        self._duplicates = judge_batches.DuplicateRanks(self._shard_ranks)
        self._sizes = judge_batches.UnequalSizes(self.group.world_size)
        self._structures = judge_batches.UnlikeStructures()
        self._steps = 0
        self._tiny_steps = 0
        self._has_logged_split = False
        self._knows_sizes: bool | None = None
        self._unsynced: list[str] = []

    @on_event
    def _epoch_start(self, event: EpochStarted) -> None:
        self._steps = 0

    def _structure(self, step: Step) -> set[str]:
        return structure(step.micro_batches[-1].batch, step.micro_batches[-1].size)

    @override
    def measure(self, step: Step, row: Row) -> None:
        batch = step.micro_batches[-1].batch
        row["smallest"] = min([micro.size for micro in step.micro_batches])
        row["is_of_model"] = step.micro_batches[-1].is_of_model
        loaders = step.micro_batches[-1].loaders
        turn = self._steps % _PERIOD // _SAMPLED  # Several loaders take turns.
        if self.group.world_size > 1 and batch is not None and turn < max(len(loaders), 1):
            row["data"] = batch_hash(batch, self.group.device, [*loaders, ""][turn])
            if not self._structures.is_settled:
                row["structure"] = text_hash("".join(sorted(self._structure(step))))
            random = step.micro_batches[-1].random
            if random is not None and (used := random.hashes_of_used(self.group.device)):
                row["random"] = used[self._steps % len(used)]  # The generators take turns in the one column.
            row["hashed"] = 1

    @override
    def judge(self, step: Step, table: Table) -> Iterator[Finding]:
        self._steps += 1
        if not self._has_logged_split:
            self._log_split(table)
        if self.group.world_size == 1 or not table.agrees("is_of_model"):
            return
        yield from findings(self._duplicates.judge(table))
        if self._knows_sizes is not False and (unequal := self._sizes.judge(table)) and self._sizes_are_known(step):
            yield Finding(unequal)
        if table.low("hashed"):
            yield from self._judge_structure(step, table)
            yield from findings(judge_samplers.shared_rng({rank: table["random"][rank] for rank in self._shard_ranks}))
        if tiny := judge_batches.tiny_batches(table, self._minimum):
            # The layers are listed again from time to time, because training may unfreeze them.
            if self._tiny_steps % _PERIOD == 0 or table.high("last"):
                layers = self.group.gather("BatchNorm layers", lambda: unsynced_layers(self.loop.model)[:1])
                self._unsynced = layers.get(0, [])
            self._tiny_steps += 1
            if self._unsynced:
                yield from findings(judge_batches.small_batch(tiny, self._unsynced[0]))

    def _sizes_are_known(self, step: Step) -> bool:
        """False if the batches may be time-first, with one size on all ranks. This is collective."""

        def look() -> set[int]:
            micro = step.micro_batches[-1]
            is_stated = bool(micro.drawn) or stream_batch_size(micro.loaders.get("")) == micro.size
            return set() if is_stated else possible_sizes(micro.batch)

        if self._knows_sizes is None:
            self._knows_sizes = self.group.agree(
                "the batches' axes", look, lambda seen: not set.intersection(*seen.values())
            )
        return bool(self._knows_sizes)

    def _judge_structure(self, step: Step, table: Table) -> Iterator[Finding]:
        if self._structures.judge(table):
            look = partial(self._structure, step)
            yield from findings(self.group.agree("the batches' structure", look, judge_batches.structure_mismatch))

    def _log_split(self, table: Table) -> None:
        self._has_logged_split = True
        members = self.group.members
        epochs = self.loop.get(Epochs)
        lengths = self.group.gather("the loaders' lengths", lambda: epochs.batches_per_epoch)
        if self.group.rank == 0:
            sizes = [round(float(size)) for size in table["batch_size"]]
            counts = [lengths.get(each.rank, math.inf) for each in members]
            several_hosts = len({member.host for member in members}) > 1
            accumulate = epochs.batches_per_step
            text = split_table(
                [f"{each.host} {each.device}" if several_hosts else each.device for each in members],
                sizes,
                counts,
                sum({each.shard: sizes[each.rank] for each in members}.values()),
                accumulate,
            )
            if math.isfinite(sum(counts)):
                text += "\n" + updates_line(counts[0], accumulate, self._batches_alone(counts, table))
            logger.info(text)

    def _batches_alone(self, counts: list[float], table: Table) -> float | None:
        """How many batches one device would have in an epoch. It is None if the loop may cut the epoch short."""
        loaders = list(self.loop.get(Data).loaders.values())
        if len(self._shard_ranks) == 1:
            return None
        loader = loaders[0] if len(loaders) == 1 else None
        if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
            if not sampler_facts.has_torchs_sampler(loader) or counts[0] < len(loader):
                return None
            if (sampler := sampler_facts.distributed_sampler(loader)) is not None and loader.batch_size:
                dataset: Any = sampler.dataset
                return (math.floor if loader.drop_last else math.ceil)(len(dataset) / loader.batch_size)
        is_same_data = table.low("hashed") and table.agrees("data")
        return counts[0] if is_same_data else sum(counts[rank] for rank in self._shard_ranks)

    @on_event
    def _explain_refusal(self, event: Failed) -> Iterator[Finding]:
        """Report a batch that BatchNorm has refused as too small, since that step never reaches the exchange."""
        step = self.view.step
        is_refused = isinstance(event.error, ValueError) and "more than 1 value per channel" in str(event.error)
        if is_refused and step is not None and (layers := unsynced_layers(self.loop.model)):
            sizes = {self.group.rank: step.micro_batches[-1].size or 1}
            yield Finding(judge_batches.small_batch(sizes, layers[0]))
