"""Verifies how the data is split between the ranks."""

from collections.abc import Sequence

from typing_extensions import override

from lightning_nanwatch.batchnorm.layers import unsynced_layers
from lightning_nanwatch.callbacks.base import Part, PathLike, is_count, require
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.checks.data_split import judge_batches as batch_split
from lightning_nanwatch.checks.data_split import judge_samplers as sharding
from lightning_nanwatch.checks.data_split.epoch_lengths import EpochLengths
from lightning_nanwatch.checks.data_split.samplers import EvaluationPadding, Samplers
from lightning_nanwatch.comm.exchange import Row
from lightning_nanwatch.engine.check import Monitor
from lightning_nanwatch.engine.session import Session
from lightning_nanwatch.records.console import logger
from lightning_nanwatch.records.table import Table
from lightning_nanwatch.reporting.message import split_table
from lightning_nanwatch.utils.batches import structure
from lightning_nanwatch.utils.fingerprint import batch_hash, text_hash

_SAMPLED, _PERIOD = 6, 500  # the contents of 6 steps in every 500 are compared for each loader, from each epoch's start


class BatchSplitCheck(Part):
    """Checks that ranks get different data, in batches of like form and size, and equally many of them.

    It prints who trains on how much at the first step, and reports ``duplicate_data``, ``batch_mismatch``,
    ``small_batch``, ``uneven_batches``, ``split_mismatch``, ``repeated_order``, ``padded_eval`` and ``shared_rng``.
    It uses up none of the user's iterators or random numbers.

    Args:
        min_batch_size: Fewer samples than this on a rank, ahead of unsynced BatchNorm, draw a warning.
        dirpath: Where incidents go. By default ``nanwatch/`` in the trainer's log folder.
        silence: Kinds of incident that are neither reported nor stop the run.
        fatal: Kinds of incident that stop the run, even as warnings.

    Example:
        >>> BatchSplitCheck(min_batch_size=8).min_batch_size
        8
    """

    def __init__(
        self,
        *,
        min_batch_size: int = 4,
        dirpath: PathLike | None = None,
        silence: Sequence[str] = (),
        fatal: Sequence[str] = (),
    ) -> None:
        super().__init__(dirpath, silence, fatal)
        require(is_count(min_batch_size, 1), "min_batch_size", min_batch_size, "1 or more")
        self.min_batch_size = min_batch_size

    @override
    def _monitors(self, session: Session) -> list[Monitor]:
        several = session.run.world_size > 1
        monitors: list[Monitor] = [EvaluationPadding(session)] if several else []
        if session.fitting:
            monitors += [_BatchSplit(session, self.min_batch_size), Samplers(session)]
            monitors += [EpochLengths(session)] if several else []
        return monitors


class _BatchSplit(Monitor):
    columns = ("data", "structure", "random", "smallest")
    switches = ("hashed",)

    def __init__(self, session: Session, min_batch_size: int) -> None:
        super().__init__(session)
        self._minimum, self._shard_ranks = min_batch_size, self.run.shard_ranks()
        self._duplicates = batch_split.DuplicateRanks(self._shard_ranks)
        self._sizes = batch_split.UnequalSizes(self.run.world_size)
        self._steps = self._mismatches = 0
        self._introduced = False
        self._unsynced: list[str] = []
        self._tiny_steps = 0

    @override
    def epoch_start(self) -> None:
        self._steps = 0

    def _structure(self, step: Step) -> set[str]:
        return structure(step.micro_batches[-1].batch, step.micro_batches[-1].size)

    @override
    def measure(self, step: Step, row: Row) -> None:
        batch = step.micro_batches[-1].batch
        row["smallest"] = min([micro.size for micro in step.micro_batches])
        loaders = self.session.loaders.training
        turn = self._steps % _PERIOD // _SAMPLED  # each of several loaders has one
        if self.run.world_size > 1 and batch is not None and turn < max(len(loaders), 1):
            row["data"] = batch_hash(batch, self.run.device, [*loaders, ""][turn])
            row["structure"] = text_hash("".join(sorted(self._structure(step))))
            if (random := step.micro_batches[-1].random) is not None:
                row["random"] = random.hash_if_used(self.run.device)
            row["hashed"] = 1

    @override
    def judge(self, step: Step, table: Table) -> None:
        self._steps += 1
        if not self._introduced:
            self._introduce(table)
        if self.run.world_size == 1:
            return
        self.responder.warn(self._duplicates.judge(table))
        self.responder.warn(self._sizes.judge(table))
        if table.low("hashed"):
            self._judge_structure(step, table)
            self.responder.warn(sharding.shared_rng({rank: table["random"][rank] for rank in self._shard_ranks}))
        if tiny := batch_split.tiny_batches(table, self._minimum):
            if self._tiny_steps % _PERIOD == 0 or table.high("last"):  # layers may be unfrozen as training goes on
                layers = self.run.gather("BatchNorm layers", lambda: unsynced_layers(self.run.module)[:1])
                self._unsynced = layers.get(0, [])
            self._tiny_steps += 1
            if self._unsynced:
                self.responder.warn(batch_split.small_batch(tiny, self._unsynced[0]))

    def _judge_structure(self, step: Step, table: Table) -> None:
        self._mismatches = self._mismatches + 1 if not table.agrees("structure") else 0
        if self._mismatches == 2:  # once may be an empty sample or an optional field
            look = lambda: self._structure(step)  # noqa: E731
            self.responder.warn(self.run.agree("the batches' structure", look, batch_split.structure_mismatch))

    def _introduce(self, table: Table) -> None:
        self._introduced = True
        members = self.run.members
        lengths = self.run.gather("the loaders' lengths", lambda: self.run.trainer.num_training_batches)
        if self.run.rank == 0:
            sizes = [round(float(size)) for size in table["batch_size"]]
            several_hosts = len({member.host for member in members}) > 1
            logger.info(
                split_table(
                    [f"{each.host} {each.device}" if several_hosts else each.device for each in members],
                    sizes,
                    [lengths.get(each.rank, float("inf")) for each in members],
                    sum({each.shard: sizes[each.rank] for each in members}.values()),
                    self.run.trainer.accumulate_grad_batches,
                )
            )

    @override
    def failed(self, error: BaseException) -> None:
        """BatchNorm refuses a single value, so that step never reaches the exchange."""
        step = self.session.watcher.step
        refused = isinstance(error, ValueError) and "more than 1 value per channel" in str(error)
        if refused and step is not None and (layers := unsynced_layers(self.run.module)):
            self.responder.tell(batch_split.small_batch({self.run.rank: step.micro_batches[-1].size or 1}, layers[0]))
