"""Posts each rank's results after an epoch or an evaluation, and its count of samples after a prediction."""

from contextlib import suppress

from torch.utils.data import DistributedSampler
from typing_extensions import override

from lightning_nanwatch.capture.events import (
    CollectiveComing,
    EpochResultsLogged,
    EvaluationBatchStarted,
    EvaluationEnded,
    EvaluationStarted,
    LoopEnded,
    on_event,
)
from lightning_nanwatch.checks.partial_eval.judge import (
    Evaluated,
    partial_predictions,
    partial_results,
    partial_training_results,
)
from lightning_nanwatch.engine.capabilities import Evaluation, Predictions
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.incident import Incident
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
        self._post = self.responder.topic("the results", partial_results, _key)
        self._post_training = self.responder.topic("the epoch's results", partial_training_results, _key)
        self._is_evaluating = False
        self._has_met = False

    @on_event
    def _begin(self, event: EvaluationStarted) -> None:
        self._is_evaluating = True
        self._has_met = False

    @on_event
    def _note_meeting(self, event: CollectiveComing) -> None:
        """The user's own code may be gathering the outputs, or waiting until all ranks have written them to files."""
        if self._is_evaluating and not self._has_met:
            self._has_met = self.loop.get(Evaluation).is_in_users_code()

    @on_event
    def _compare(self, event: EvaluationEnded) -> None:
        self._is_evaluating = False
        if not self.group.progress.is_sanity_check:
            self._post(self._look, round=self.group.progress.position)

    def _look(self) -> Evaluated:
        evaluation = self.loop.get(Evaluation)
        is_sharded = all(_is_sharded(loader) for loader, _ in evaluation.loaders())
        return Evaluated(evaluation.epoch_results(), is_sharded and not self._has_met)

    @on_event
    def _compare_training(self, event: EpochResultsLogged) -> None:
        self._post_training(self.loop.get(Evaluation).training_results, round=self.group.progress.position)


def _key(incident: Incident) -> object:
    return incident.kind, incident.severity, incident.summary


def _is_sharded(loader: object) -> bool:
    samplers = [getattr(each, "sampler", None) for each in (loader, getattr(loader, "batch_sampler", None))]
    return any(isinstance(each, DistributedSampler) and each.num_replicas > 1 for each in samplers)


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
            leaves(event.batch, skims=True)
            self._samples += batch_size(event.batch)

    @on_event
    def _compare(self, event: LoopEnded) -> None:
        self._post(lambda: (self._samples, None if self._has_gathered else self.loop.get(Predictions).unkept()))
