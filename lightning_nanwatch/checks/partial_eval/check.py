"""Posts each rank's results after an evaluation, and its count of samples after a prediction."""

from contextlib import suppress

from typing_extensions import override

from lightning_nanwatch.capture import collective_tap
from lightning_nanwatch.checks.partial_eval.judge import partial_predictions, partial_results
from lightning_nanwatch.engine.check import Check, Context
from lightning_nanwatch.utils.batches import UnreadableBatchError, batch_size, leaves


class PartialResults(Check):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._post = self.responder.topic("the results", partial_results, lambda each: (each.kind, each.severity))

    @override
    def evaluation_end(self) -> None:
        if not self.group.progress.is_sanity_check:
            self._post(self.loop.logging.epoch_results, round=self.group.progress.position)


class PartialPredictions(Check):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._samples, self._has_gathered = 0, False
        self._post = self.responder.topic("the predictions", partial_predictions)
        context.patches.enter_context(collective_tap.before_each(self._before_collective))

    def _before_collective(self, group: object, method: str, args: object) -> None:
        self._has_gathered |= "gather" in method

    @override
    def evaluation_batch_start(self, batch: object, batch_idx: int, dataloader_idx: int) -> None:
        with suppress(UnreadableBatchError):
            leaves(batch)
            self._samples += batch_size(batch)

    @override
    def loop_end(self, deadline: float) -> None:
        self._post(lambda: (self._samples, None if self._has_gathered else self.loop.unkept_predictions()))
