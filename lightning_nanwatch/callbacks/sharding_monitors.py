"""The parts of ``BatchSplitCheck`` that look at samplers and streams, and not at single batches."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_nanwatch.callbacks.monitor import Monitor
from lightning_nanwatch.callbacks.session import Session
from lightning_nanwatch.checks import batch_split, sharding
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.table import Table
from lightning_nanwatch.runtime import loops, samplers
from lightning_nanwatch.runtime.epoch_meeting import EpochMeeting
from lightning_nanwatch.runtime.exchange import Row
from lightning_nanwatch.runtime.fingerprint import batch_hash
from lightning_nanwatch.runtime.step import Step

_OVERLAP_STEP = 500  # at which an epoch that is still going is judged
_ORDER = 32  # indices by which two epochs' orders are compared


class EpochLengths(Monitor):
    """``uneven_batches``: before an epoch if the lengths are known, and otherwise when a rank runs dry."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._meeting = EpochMeeting(self.run)
        self._needed, self._met = float("inf"), False

    @override
    def epoch_start(self) -> None:
        trainer = self.run.trainer
        self._needed, self._met = loops.batches_until_max_steps(trainer), False
        lengths = self.run.gather("the loaders' lengths", lambda: trainer.num_training_batches)
        known = {rank: int(length) for rank, length in lengths.items() if length != float("inf")}
        # A rank that reaches its last batch goes on to validate, which the others would not.
        self.responder.stop(batch_split.uneven_batches(known, self._needed + trainer.enable_validation))

    @override
    def batch_start(self, step: Step) -> None:
        if step.micros[-1].last and step.micros[-1].batch_idx + 1 < self._needed:
            self._meet(before_last_batch=True)

    @override
    def data_end(self) -> None:
        self._meet(before_last_batch=False)

    def _meet(self, before_last_batch: bool) -> None:
        if not self._met:
            self._met = True
            if ranks := self._meeting.attend(before_last_batch):
                stopping = self.run.trainer.should_stop and not before_last_batch
                count = self.run.progress.batches
                self.responder.abort(sharding.stopped_alone(ranks) if stopping else sharding.ran_dry(ranks, count))


class Samplers(Monitor):
    """``split_mismatch``, ``repeated_order``, and ``duplicate_data`` that shows in indices or between workers."""

    columns = ("workers_repeat",)

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._steps = 0
        self._drawn: dict[str, list[int]] = {}
        self._order: list[int] = []
        self._last_epoch: Any = None
        self._workers, self._stream = 0, ""
        self._hashes: list[Tensor] = []

    @property
    def _loaders(self) -> dict[str, Any]:
        return self.session.loaders.training

    @override
    def epoch_start(self) -> None:
        self._order = []
        if self.run.progress.passes == 1:
            streams = [(samplers.stream_workers(loader), path) for path, loader in self._loaders.items()]
            self._workers, self._stream = max(streams, default=(0, ""))

    @override
    def batch_start(self, step: Step) -> None:
        micro = step.micros[-1]
        if self._workers > 1 and micro.batch is not None:
            self._hashes.append(batch_hash(micro.batch, self.run.device, self._stream))
        for path, indices in micro.drawn.items():
            if len(self._order) < _ORDER:
                self._order += indices
            if self.run.progress.passes == 1 and self._steps < _OVERLAP_STEP and self.run.world_size > 1:
                self._drawn.setdefault(path, []).extend(indices)

    @override
    def measure(self, step: Step, row: Row) -> None:
        if len(self._hashes) >= self._workers + 2:
            hashes, workers, self._hashes, self._workers = self._hashes, self._workers, [], 0
            row["workers_repeat"] = sharding.workers_repeat(torch.stack(hashes).tolist(), workers)  # one sync a run

    @override
    def judge(self, step: Step, table: Table) -> None:
        self._steps += 1
        if table.high("workers_repeat"):
            self.responder.warn(sharding.duplicate_workers(table["workers_repeat"].nonzero()[0].tolist()))
        if self._steps == 1 or (self._steps == _OVERLAP_STEP and self.run.progress.passes == 1):
            self._judge_splits()

    def _judge_splits(self) -> None:
        """The samplers' settings, and then the indices drawn so far."""
        if self.run.world_size == 1:
            return
        speakers = self.run.speakers()

        def look() -> Any:
            splits = {path: samplers.split_of(loader) for path, loader in self._loaders.items()}
            return {
                path: (split, samplers.followed(self._loaders[path].dataset, self._drawn.get(path, [])))
                for path, split in splits.items()
                if split is not None
            }

        def decide(seen: dict[int, Any]) -> Incident | None:
            for path in seen.get(0, {}):
                loaders = {rank: seen[rank][path] for rank in speakers if path in seen.get(rank, {})}
                splits, drawn = ({rank: each[part] for rank, each in loaders.items()} for part in (0, 1))
                if len(loaders) == len(speakers) and (
                    found := sharding.judge_splits(splits) or sharding.judge_overlap(splits, drawn)
                ):
                    return found
            return None

        if incident := self.run.agree("the samplers", look, decide):
            self.responder.report(incident, key=incident.kind)

    @override
    def epoch_end(self) -> None:
        passes = self.run.progress.passes
        if passes == 1 and 1 < self._steps < _OVERLAP_STEP:
            self._judge_splits()
        self._drawn = {}
        if passes <= 3 and (ranks := self.run.agree("the order", self._repeats, lambda r: [k for k in r if r[k]])):
            self.responder.warn(sharding.repeated_order(ranks))

    def _repeats(self) -> bool:
        shuffles = [each for each in map(samplers.shuffle_epoch, self._loaders.values()) if each is not None]
        before, self._last_epoch = self._last_epoch, (shuffles, self._order[:_ORDER])
        if before is None or not set(before[0]) & set(shuffles):
            return False
        several, order = len(self._loaders) > 1, self._order[:_ORDER]
        return several or not order or (order == before[1] and order != sorted(order))


class EvaluationPadding(Monitor):
    """``padded_eval``, looked for once."""

    _looked = False

    @override
    def evaluation_end(self) -> None:
        if self._looked or self.run.trainer.sanity_checking:
            return
        self._looked = True

        def look() -> tuple[int, int] | None:
            found = (samplers.padding(*each) for each in loops.evaluation_loaders(self.run.trainer))
            return next(filter(None, found), None)

        seen = self.run.gather("the padding", look)
        if (padded := seen.get(0)) and all(seen.values()):
            self.responder.warn(sharding.padded_eval(*padded, self.run.world_size))
