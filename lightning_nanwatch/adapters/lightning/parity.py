"""What ``nanwatch parity`` changes in a ``Trainer`` or a ``Fabric``, and reads from them. It imports no Lightning."""

import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any, NoReturn, Protocol

import torch

from lightning_nanwatch.records.user_code import FRAMEWORK, distance
from lightning_nanwatch.utils.imports import arguments_of, intercept, when_imported

_MUTED = ("log_hyperparams", "log_graph", "save", "finalize", "after_save_checkpoint")


class Probe(Protocol):
    trace: Any
    syncs_batchnorm: bool

    @property
    def has_enough(self) -> bool: ...

    def log(self, figures: Mapping[Any, Any], is_of_epoch: bool | None = None, is_result: bool = False) -> None: ...

    def end_loop(self) -> None: ...

    def finish(self) -> NoReturn: ...


def follow(probe: Probe, ranks: int | None, gpus: int) -> None:
    """``ranks`` is None where the script's own number holds."""
    for name in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(name, _Trainers(probe, ranks, gpus).install)
    for name in ("lightning.fabric", "lightning_fabric"):
        when_imported(name, partial(_follow_fabric, probe, ranks, gpus))


def _follow_fabric(probe: Probe, ranks: int | None, gpus: int, fabric: Any) -> None:
    def log(original: Callable[..., None], own: Any, metrics: Mapping[str, Any], *_: Any, **__: Any) -> None:
        probe.log(metrics)

    _place(fabric, fabric.connector._Connector, ranks, gpus)
    intercept(fabric.Fabric, "log_dict", log)


def _place(package: Any, connector: type, ranks: int | None, gpus: int) -> None:
    """Put all ranks on this machine. One rank keeps DDP, or the script's own collectives would raise."""

    def connect(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        given = arguments_of(original, *args, **kwargs)
        count = ranks or _count(given.get("devices", "auto"), gpus) * given.get("num_nodes", 1)
        accelerator = "cuda" if gpus and given.get("accelerator") != "cpu" else "cpu"
        strategy = given.get("strategy", "auto")
        if count == 1 and hasattr(strategy, "_data_parallel_size"):
            strategy._data_parallel_size = strategy._tensor_parallel_size = 1
        given |= {"devices": count, "num_nodes": 1, "accelerator": accelerator}
        original(**given | {"strategy": "ddp" if strategy == "auto" else strategy})

    def gather(original: Callable[..., Any], strategy: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """One device gathers nothing, and so loses no gradient."""
        return tensor.unsqueeze(0) if ranks == 1 else original(strategy, tensor, *args, **kwargs)

    intercept(connector, "__init__", connect)
    intercept(package.strategies.ParallelStrategy, "all_gather", gather)
    cuda = package.accelerators.CUDAAccelerator
    cuda.parse_devices = staticmethod(lambda count: [each % gpus for each in range(count)])


def _count(devices: Any, gpus: int) -> int:
    if devices in ("auto", -1, "-1"):
        return int(os.environ.get("WORLD_SIZE", gpus or 1))
    if isinstance(devices, str) and "," in devices:
        return len([each for each in devices.split(",") if each.strip()])
    return int(devices) if isinstance(devices, (int, str)) else len(devices)


class _Trainers:
    def __init__(self, probe: Probe, ranks: int | None, gpus: int) -> None:
        self._probe = probe
        self._ranks = ranks
        self._gpus = gpus
        self._monitored: set[str | None] = set()

    def install(self, pl: Any) -> None:
        def part(name: str) -> Any:
            return import_module(f"{pl.__name__}.{name}")

        _place(pl, part("trainer.connectors.accelerator_connector")._AcceleratorConnector, self._ranks, self._gpus)
        callbacks = part("trainer.connectors.callback_connector")._CallbackConnector
        for name in ("on_trainer_init", "_attach_model_callbacks"):
            intercept(callbacks, name, self._leave_out_pack)
        intercept(pl.Trainer, "_run", self._run)
        intercept(pl.loops._TrainingEpochLoop, "on_advance_end", self._batch_end)
        intercept(pl.loops._TrainingEpochLoop, "_should_check_val_fx", self._should_validate)
        intercept(pl.loops._FitLoop, "advance", self._advance)
        intercept(pl.loops._FitLoop, "on_advance_end", self._epoch_end)
        intercept(part("trainer.connectors.logger_connector.result")._ResultCollection, "metrics", self._metrics)

    def _leave_out_pack(self, original: Callable[..., None], connector: Any, *args: Any, **kwargs: Any) -> None:
        """Its checks would judge what the comparison does. Only its synced BatchNorm is part of the maths."""
        original(connector, *args, **kwargs)
        trainer = connector.trainer
        ours = [each for each in trainer.callbacks if hasattr(type(each), "syncs_batchnorm")]
        trainer.callbacks = [each for each in trainer.callbacks if each not in ours]
        if any(each.syncs_batchnorm for each in ours):
            trainer.pack_syncs_batchnorm = True  # The trainer may be sent to a spawned rank.

    def _run(self, original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        trainer.num_sanity_val_steps = 0
        for logger in trainer.loggers:
            kind = type(logger)
            for name in _MUTED:
                setattr(kind, name, lambda *_, **__: None)
            kind.log_metrics = lambda _, metrics, *__, **___: self._logged_by_hand(metrics)
        return original(trainer, *args, **kwargs)

    def _logged_by_hand(self, metrics: Mapping[str, Any]) -> None:
        if distance(sys._getframe(2).f_code.co_filename) != FRAMEWORK:
            self._probe.log(metrics)

    def _batch_end(self, original: Callable[..., None], loop: Any, fetcher: Any) -> None:
        if self._probe.has_enough:
            fetcher.done = loop.batch_progress.is_last_batch = True
        if loop.batch_progress.is_last_batch:
            self._probe.end_loop()
        original(loop, fetcher)

    def _should_validate(self, original: Callable[..., bool], loop: Any, *_: Any) -> bool:
        return bool(loop.batch_progress.is_last_batch and loop.trainer.enable_validation)

    def _advance(self, original: Callable[..., None], loop: Any) -> None:
        trainer = loop.trainer
        readers = [*trainer.callbacks, *trainer.lr_scheduler_configs]
        self._monitored = {each.monitor for each in readers if isinstance(getattr(each, "monitor", None), str)}
        self._probe.trace.batch_limit = trainer.limit_train_batches
        self._probe.syncs_batchnorm |= getattr(trainer, "pack_syncs_batchnorm", False)
        original(loop)

    def _epoch_end(self, original: Callable[..., None], loop: Any) -> None:
        original(loop)
        if self._probe.has_enough:
            self._probe.finish()

    def _metrics(self, original: Callable[..., Any], results: Any, on_step: bool) -> Any:
        metrics = original(results, on_step)
        for _, result in results.valid_items():
            names = results._forked_name(result, on_step)
            value = results._get_cache(result, on_step)
            is_result = result.meta.fx.endswith("epoch_end") or not self._monitored.isdisjoint(names)
            if value is not None:
                self._probe.log({names[1]: value}, not on_step, is_result)
        return metrics
