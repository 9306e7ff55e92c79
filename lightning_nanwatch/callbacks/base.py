"""The base classes, through which the pack's callbacks find each other and share one session."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning_utilities.core.rank_zero import rank_zero_only
from typing_extensions import override

from lightning_nanwatch.adapters.lightning.both_lightnings import EitherCallback
from lightning_nanwatch.adapters.lightning.connection import Connection, explain_outside_loop
from lightning_nanwatch.adapters.lightning.step_function import callbacks_of
from lightning_nanwatch.callbacks.options import PathLike, require
from lightning_nanwatch.callbacks.registry import CHECKS, package_of, rules_of, severities
from lightning_nanwatch.engine.session import CheckSpec, Session
from lightning_nanwatch.engine.settings import RollbackSettings, Settings
from lightning_nanwatch.records.console import logger
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.internal_errors import InternalErrors
from lightning_nanwatch.records.tally import Tally
from lightning_nanwatch.utils.patches import Patches


class PackCallback(EitherCallback):
    """The first of the pack's callbacks in a trainer connects to it, and the others only contribute settings."""

    _connection: Connection | None = None
    _has_said_so = False
    describe_sample: Callable[[Any, int], object] | None = None
    on_incident: Callable[[Incident], object] | None = None
    _is_from_environment = False  # Such a callback gives way to one that the user adds later.

    def __init__(self, dirpath: PathLike | None = None, silence: Sequence[str] = (), fatal: Sequence[str] = ()) -> None:
        local = dirpath is None or (isinstance(dirpath, (str, os.PathLike)) and "://" not in os.fspath(dirpath))
        require(local, "dirpath", dirpath, "the path of a local folder")
        self.dirpath = None if dirpath is None else os.fspath(dirpath)
        self.rules = rules_of(silence, fatal)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_connection": None}

    def _parts(self) -> Sequence["Part"]:
        raise NotImplementedError

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.teardown(trainer, pl_module, stage)
        if (ours := _pack_in(trainer))[0] is self:
            parts, has_all = choose_parts(ours), not all(isinstance(callback, Part) for callback in ours)
            self._connection = Connection(trainer, self, partial(plan, shared_settings(ours), parts, has_all, stage))
            for part in parts:
                part._prepare(trainer, self._connection.patches)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._connection is not None:
            self._connection.patches.close()
            self._connection = None

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (ours := _pack_in(trainer))[0] is self and not any(callback._connection for callback in ours):
            self._cannot_guard("it was added after the trainer's set-up, or its `setup` was not called")

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        ours, connection = _pack_in(trainer), self._connection
        is_handled = connection is not None and connection.has_failed
        if ours[0] is self and not is_handled and not all(isinstance(callback, Part) for callback in ours):
            with InternalErrors().tolerated("report an exception"):
                explain_outside_loop(
                    trainer, exception, shared_settings(ours), connection is not None and connection.has_run
                )

    def on_after_setup(self, *args: Any, **kwargs: Any) -> None:
        """Warn that Fabric is not supported. Only Fabric calls this hook."""
        self._cannot_guard(
            "it needs a Lightning Trainer, and does not work under Fabric. Use lightning_nanwatch.guard there"
        )

    on_after_optimizer_step = on_after_setup  # Fabric calls this one even if no module was set up.

    def _cannot_guard(self, reason: str) -> None:
        if not self._has_said_so and getattr(rank_zero_only, "rank", 0) == 0:
            name = type(self).__name__
            logger.warning(f"NanWatch warning: {name} does not guard or check this run, because {reason}.")
        self._has_said_so = True

    @property
    def _running(self) -> Session | None:
        return self._connection.session if self._connection is not None else None

    def _emit(self, hook: str, *args: Any) -> None:
        if self._running is not None:
            self._running.emit(hook, *args)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._emit("train_end")

    def _evaluation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._running is not None:
            self._running.evaluation_batch_start(batch, batch_idx, dataloader_idx)

    def _evaluation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: object,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._running is not None:
            self._running.evaluation_batch_end(outputs, batch)

    def _evaluation_batches_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._emit("evaluation_batches_end")

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _evaluation_batch_start
    on_validation_batch_end = on_test_batch_end = _evaluation_batch_end
    on_validation_epoch_end = on_test_epoch_end = _evaluation_batches_end


class Part(PackCallback):
    """A callback with one concern, which is usually to turn on one folder of ``checks/`` and give it options."""

    _check: str | None = None
    _if_left_out = "Training goes on without its checks."

    @override
    def _parts(self) -> Sequence["Part"]:
        return [self]

    def _options(self) -> dict[str, Any]:
        """Return the arguments for the folder's ``build``."""
        return {}

    def _prepare(self, trainer: Trainer, patches: Patches) -> None:
        """Change the trainer or the model, before the strategy wraps the model."""

    def _adjust(self, settings: Settings, stage: str) -> Settings:
        """Contribute to the settings that all checks share. Any checkpoint has been restored by now."""
        return settings


def _pack_in(trainer: Trainer) -> list[PackCallback]:
    ours = [callback for callback in callbacks_of(trainer) if isinstance(callback, PackCallback)]
    has_own = any(not (isinstance(each, Part) or each._is_from_environment) for each in ours)
    return [each for each in ours if not (has_own and each._is_from_environment)]


def choose_parts(callbacks: Sequence[PackCallback]) -> list[Part]:
    """Choose one part of each type. A part that the user has listed replaces ``NanWatch``'s own."""
    chosen: dict[str, Part] = {}
    for alone in (False, True):
        parts = [part for each in callbacks if isinstance(each, Part) == alone for part in each._parts()]
        concerns = [next(kind for kind in type(part).__mro__ if Part in kind.__bases__).__name__ for part in parts]
        if twice := next((name for name in concerns if concerns.count(name) > 1), None):
            raise ValueError(f"The trainer has more than one {twice if alone else 'NanWatch'}. Pass only one.")
        chosen |= zip(concerns, parts, strict=True)
    return list(chosen.values())


def shared_settings(callbacks: Sequence[PackCallback]) -> Settings:
    rules = rules_of((k for c in callbacks for k in c.rules.silence), (k for c in callbacks for k in c.rules.fatal))
    if len(folders := {callback.dirpath for callback in callbacks} - {None}) > 1:
        raise ValueError(f"The callbacks share one incident log, but were given several `dirpath`s: {folders}.")
    describe = next(filter(None, (callback.describe_sample for callback in callbacks)), None)
    on_incident = next(filter(None, (callback.on_incident for callback in callbacks)), None)
    asks_for_curves = any(isinstance(callback, Part) and callback._check == "curves" for callback in callbacks)
    dirpath = next(iter(folders), None)
    return Settings(rules, severities(), dirpath, RollbackSettings(), Tally(), describe, on_incident, asks_for_curves)


def plan(settings: Settings, parts: Sequence[Part], has_all: bool, stage: str) -> tuple[Settings, list[CheckSpec]]:
    """Return the run's settings and checks. ``NanWatch`` sets ``has_all``, which adds those that have no callback."""
    by_check, specs = {part._check: part for part in parts}, []
    for check in CHECKS:
        if (part := by_check.get(check)) is not None:
            settings, build = part._adjust(settings, stage), partial(package_of(check).build, **part._options())
            specs.append(CheckSpec(type(part).__name__, build, part._if_left_out))
        elif has_all:
            specs.append(CheckSpec(check, package_of(check).build, Part._if_left_out))
    return settings, specs
