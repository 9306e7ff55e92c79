"""A ``Trainer``'s validation or test."""

import math
from collections.abc import Callable
from dataclasses import replace
from traceback import walk_stack
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_nanwatch.adapters.lightning.data import evaluation_loop
from lightning_nanwatch.adapters.lightning.step_function import EvaluationStep, callbacks_of
from lightning_nanwatch.capture.drawn_indices import DrawnIndices
from lightning_nanwatch.engine.capabilities import EpochResult, Evaluation
from lightning_nanwatch.records.user_code import FRAMEWORK, distance
from lightning_nanwatch.replay.step_function import StepFunction

_OF_LOOP = (".logger_connector.result", ".loops.evaluation_loop")  # The first of these syncs a logged value.


class TrainerEvaluation(Evaluation):
    def __init__(self, trainer: Trainer, indices: DrawnIndices) -> None:
        self._trainer = trainer
        self._loop = evaluation_loop(trainer)
        self._indices = indices

    def step_function(self, failing: Callable[[dict[str, Any], Any], list[Tensor]]) -> StepFunction:
        return EvaluationStep(self._trainer.lightning_module, failing)

    def loaders(self) -> list[tuple[Any, float]]:
        combined = self._loop._combined_loader
        return [] if combined is None else list(zip(combined.flattened, self._loop.max_batches, strict=False))

    def drawn(self, dataloader_idx: int) -> tuple[Any, list[int]]:
        combined = self._loop._combined_loader
        loader = combined.flattened[dataloader_idx]
        is_alone = len(combined.flattened) == 1 or combined._mode == "sequential"
        return loader, self._indices.latest(loader) if is_alone and self._loop._data_fetcher.length is not None else []

    def results(self) -> dict[str, Tensor]:
        results = self._trainer._logger_connector._callback_metrics  # The public property may sync the ranks.
        return {name: value for name, value in results.items() if isinstance(value, Tensor)}

    def epoch_results(self) -> dict[str, EpochResult]:
        return self._results_of(self._loop, lambda _: True)

    def training_results(self) -> dict[str, EpochResult]:
        """A step's figure, such as the loss, is a fair sample on any rank. It counts only if something acts on it."""
        return self._results_of(self._trainer.fit_loop.epoch_loop, lambda each: each.is_from_epoch_end or each.readers)

    def is_in_users_code(self) -> bool:
        for frame, _ in walk_stack(None):
            if frame.f_globals.get("__name__", "").endswith(_OF_LOOP):
                break
            if distance(frame.f_code.co_filename) != FRAMEWORK:
                return True
        return False

    def _results_of(self, loop: Any, is_wanted: Callable[[EpochResult], object]) -> dict[str, EpochResult]:
        trainer = self._trainer
        values = self.results()
        readers = [(type(each).__name__, getattr(each, "monitor", None)) for each in callbacks_of(trainer)]
        readers += [(type(each.scheduler).__name__, each.monitor) for each in trainer.lr_scheduler_configs]
        found = {}
        for meta in (each.meta for each in loop._results.values() if each.meta.on_epoch):
            has_suffix = meta.add_dataloader_idx and meta.dataloader_idx is not None
            suffix = f"/dataloader_idx_{meta.dataloader_idx}" if has_suffix else ""
            keys = [name + suffix for name in (meta.forked_name(False), meta.name)]
            if keys[0] in values:
                acting = [name for name, monitor in readers if monitor in keys and trainer.state.fn == "fit"]
                if is_wanted(result := EpochResult(math.nan, meta.fx.endswith("epoch_end"), acting)):
                    found[keys[0]] = replace(result, value=float(values[keys[0]]))
        return found
