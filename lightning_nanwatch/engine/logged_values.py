"""Takes back what a skipped step has logged, so that it cannot turn an epoch's mean into NaN."""

from typing_extensions import override

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.engine.check import Check


class LoggedValues(Check):
    """It is on only in a run that may skip or roll back, because it copies the metrics' states at every step."""

    @override
    def batch_start(self, step: Step) -> None:
        if len(step.micro_batches) == 1:
            self.loop.logging.mark()

    @override
    def dropped(self, step: Step) -> None:
        self.loop.logging.take_back()

    @override
    def evaluation_start(self) -> None:
        self.loop.logging.before_evaluation()

    @override
    def evaluation_end(self) -> None:
        self.loop.logging.after_evaluation()
