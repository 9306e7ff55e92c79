"""What a ``Trainer`` logs, and where and when it writes it."""

import os
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import Trainer
from torch import nn
from torchmetrics import Metric

from lightning_nanwatch.adapters.lightning.data import evaluation_loop
from lightning_nanwatch.adapters.lightning.loggers import destinations, folders_for
from lightning_nanwatch.adapters.lightning.step_function import callbacks_of
from lightning_nanwatch.capture.events import EvaluationEnded, EvaluationStarted, on_event
from lightning_nanwatch.capture.loop import LoggedValues
from lightning_nanwatch.compat.metrics import SavedMetric
from lightning_nanwatch.engine.capabilities import Dashboards, Metrics
from lightning_nanwatch.records.folders import Folders, in_log_folder, is_run_folder
from lightning_nanwatch.reporting.delivery import Destination
from lightning_nanwatch.utils.patches import Patches

#: A trainer keeps its folder from `fit` to `test`, as it keeps the version of its logger.
_FOLDERS: WeakKeyDictionary[Trainer, Any] = WeakKeyDictionary()


def choose_folders(trainer: Trainer) -> Folders:
    """Call this only on rank 0, or on a rank that is watched alone."""
    folders: Folders = _FOLDERS.get(trainer) or folders_for(trainer.loggers, str(trainer.default_root_dir))
    if is_run_folder(folders.incidents):  # Otherwise the user may give the trainer another logger before its next run.
        _FOLDERS[trainer] = folders
    return folders


def folders_of(trainer: Trainer, own_folder: bool) -> Folders:
    """This is collective, because rank 0 broadcasts them."""
    chosen: Any = choose_folders(trainer) if trainer.is_global_zero or own_folder else None
    folders: Folders = trainer.strategy.broadcast(chosen)
    if own_folder:
        return in_log_folder(os.path.join(folders.curves, f"process_{trainer.global_rank}"), True)
    return folders


class TrainerDashboards(Dashboards):
    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self._trainer = trainer
        self._patches = patches

    def other_loggers(self) -> list[Destination]:
        return destinations(self._trainer.loggers, self._patches)

    def step(self) -> int:
        return self._trainer.fit_loop.epoch_loop._batches_that_stepped

    def is_due(self) -> bool:
        every = self._trainer.log_every_n_steps  # type: ignore[attr-defined]
        return every > 0 and (self.step() + 1) % every == 0


class TrainerLogging(LoggedValues, Metrics):
    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self._trainer = trainer
        self._patches = patches

        self._metrics: list[Metric] | None = None
        self._saved: dict[int, SavedMetric] = {}
        self._shown: list[dict[str, Any]] = []
        self._before_evaluation: dict[int, int] = {}
        self._is_taking_back = False

    def mark(self) -> None:
        connector = self._trainer._logger_connector
        results = self._trainer.fit_loop.epoch_loop._results
        if self._metrics is None:
            self._patches.wrap(connector, "on_batch_end", self._on_batch_end)
        if self._metrics is None or self._trainer.fit_loop.epoch_loop.batch_idx < 2:
            owners: list[nn.Module] = [self._trainer.lightning_module]
            owners += [
                each for c in callbacks_of(self._trainer) for each in vars(c).values() if isinstance(each, nn.Module)
            ]
            self._metrics = [each for owner in owners for each in owner.modules() if isinstance(each, Metric)]
        self._saved = {id(each): SavedMetric(each) for each in (*self._metrics, *results.values())}
        self._shown = [dict(connector._callback_metrics), dict(connector._progress_bar_metrics)]
        self._is_taking_back = False

    def take_back(self) -> None:
        connector = self._trainer._logger_connector
        results = self._trainer.fit_loop.epoch_loop._results
        shown: list[dict[str, Any]] = [connector._callback_metrics, connector._progress_bar_metrics]
        self._is_taking_back = True
        for saved in self._saved.values():
            saved.restore()
        for key, result in list(results.items()):
            result._forward_cache = None  # This is the value that Lightning would log for this step.
            for now, before in zip(shown, self._shown, strict=False):
                for name in (result.meta.name, result.meta.forked_name(True)):
                    now.pop(name, None)
                    now.update({name: before[name]} if name in before else {})
            if id(result) not in self._saved:
                del results[key]

    def _on_batch_end(self, original: Callable[[], None]) -> None:
        """Lightning reads the batch's values here, after the hooks that end a batch have logged theirs."""
        if self._is_taking_back and self._trainer.training:
            self.take_back()
            self._is_taking_back = False
        original()

    @on_event
    def _count_updates(self, event: EvaluationStarted) -> None:
        self._before_evaluation = {id(each): each.update_count for each in self._metrics or ()}

    @on_event
    def _keep_evaluation(self, event: EvaluationEnded) -> None:
        """Keep what the evaluation has done to metrics, even if it came in the middle of a step that is dropped."""
        for metric in self._metrics or ():
            if metric.update_count != self._before_evaluation.get(id(metric)):
                self._saved[id(metric)] = SavedMetric(metric)

    def listen(self, listener: Callable[[str, Any, int | None], None], in_training: bool) -> None:
        def log(original: Callable[..., None], hook: str, name: str, value: Any, **options: Any) -> None:
            listener(name, value, options.get("batch_size"))
            original(hook, name, value, **options)

        if (loop := self._trainer.fit_loop.epoch_loop if in_training else evaluation_loop(self._trainer)) is not None:
            self._patches.wrap(loop._results, "log", log)
