"""Posts each rank's results after an evaluation, and its count of samples after a prediction."""

from contextlib import suppress

from typing_extensions import override

from lightning_nanwatch.capture.events import (
    CollectiveComing,
    EvaluationBatchStarted,
    EvaluationEnded,
    LoopEnded,
    on_event,
)
from lightning_nanwatch.checks.partial_eval.judge import partial_predictions, partial_results
from lightning_nanwatch.engine.capabilities import Evaluation, Predictions
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.utils.batches import UnreadableBatchError, batch_size, leaves


class _OnShards(Check):
    kind = "partial_eval"

    @classmethod
    @override
    def applies(cls, context: Context) -> bool:
        return super().applies(context) and len(context.group.shard_ranks()) > 1


class PartialResults(_OnShards):
    requires = (Evaluation,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._post = self.responder.topic("the results", partial_results, lambda each: (each.kind, each.severity))

    @on_event
    def _compare(self, event: EvaluationEnded) -> None:
        if not self.group.progress.is_sanity_check:
            self._post(self.loop.get(Evaluation).epoch_results, round=self.group.progress.position)


class PartialPredictions(_OnShards):
    requires = (Predictions,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._samples = 0
        self._has_gathered = False
        self._post = self.responder.topic("the predictions", partial_predictions)

    @on_event
    def _note_gather(self, event: CollectiveComing) -> None:
        self._has_gathered |= "gather" in event.method

    @on_event
    def _count(self, event: EvaluationBatchStarted) -> None:
        with suppress(UnreadableBatchError):
            leaves(event.batch)
            self._samples += batch_size(event.batch)

    @on_event
    def _compare(self, event: LoopEnded) -> None:
        self._post(lambda: (self._samples, None if self._has_gathered else self.loop.get(Predictions).unkept()))
