"""The base class, through which the pack's callbacks find each other and share one session."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning_utilities.core.rank_zero import rank_zero_only
from typing_extensions import override

from lightning_nanwatch.adapters.lightning import lifetime
from lightning_nanwatch.adapters.lightning.both_lightnings import EitherCallback
from lightning_nanwatch.adapters.lightning.connection import Connection
from lightning_nanwatch.adapters.lightning.purposes import purpose_reader
from lightning_nanwatch.adapters.lightning.step_function import callbacks_of
from lightning_nanwatch.adapters.lightning.sync_batchnorm import synchronize_fit
from lightning_nanwatch.callbacks.stored import migrated
from lightning_nanwatch.capture.events import EvaluationBatchesEnded, TrainingEnded
from lightning_nanwatch.checks.exception.outside import explain_outside_loop
from lightning_nanwatch.checks.registry import CHECKS
from lightning_nanwatch.engine.session import Plan, Session
from lightning_nanwatch.job.plan import JobPlan
from lightning_nanwatch.records.console import logger
from lightning_nanwatch.records.options import NAMES, Options
from lightning_nanwatch.records.tally import Tally


class PackCallback(EitherCallback):
    """The first of the pack's callbacks in a trainer connects to it, and the others only contribute their options."""

    #: This is the name in ``CHECKS`` of what the callback turns on. ``NanWatch`` has None, and turns on everything.
    _concern: str | None = None
    _connection: Connection | None = None
    _tally: Tally | None = None
    _is_resumed = False
    _has_said_so = False
    _is_from_environment = False  # Such a callback gives way to one that the user adds later.

    def __init__(self, arguments: dict[str, Any]) -> None:
        """Take the options from among the arguments of a subclass's own ``__init__``."""
        self.settings = Options(**{name: arguments[name] for name in NAMES & arguments.keys()})

    def __getattr__(self, name: str) -> Any:
        """Give each option as an attribute."""
        if name not in NAMES:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.settings, name)

    @property
    def syncs_batchnorm(self) -> bool:
        return self.settings.sync_batchnorm or self._concern == "batchnorm"

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_connection", "_tally", "_is_resumed")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if not isinstance(state.get("settings"), Options):
            state = migrated(state)
        vars(self).update(state)

    @override
    def state_dict(self) -> dict[str, Any]:
        if self._concern == "divergence" and self._tally is not None:
            return self._tally.to_dict()
        return (self._tally or Tally()).to_dict() if self._concern in (None, "nonfinite") else {}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._tally = Tally.from_dict(state_dict)
        self._is_resumed = True

    def _tally_for(self, stage: str) -> Tally:
        """A fit counts from 0, unless it resumes a checkpoint."""
        if self._tally is None or (stage == "fit" and not self._is_resumed):
            self._tally = Tally()
        if stage == "fit":
            self._is_resumed = False
        return self._tally

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.teardown(trainer, pl_module, stage)
        ours = _pack_in(trainer)
        if ours[0] is not self:
            return
        plan = _plan(ours)
        owners = _owners(ours)
        keeper = owners.get("nonfinite") or owners.get("divergence", self)
        self._connection = Connection(trainer, self, plan, partial(keeper._tally_for, stage))
        self._connection.patches.callback(setattr, self, "_connection", None)  # An exception skips `teardown`.
        if stage == "fit" and any(each.syncs_batchnorm for each in ours):
            synchronize_fit(trainer, self._connection.patches)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._connection is not None:
            self._connection.patches.close()

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (ours := _pack_in(trainer))[0] is self and not any(callback._connection for callback in ours):
            self._cannot_guard("it was added after the trainer's set-up, or its `setup` was not called")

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

    def _emit(self, event: object) -> None:
        if self._running is not None:
            self._running.events.emit(event)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._emit(TrainingEnded())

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
        self._emit(EvaluationBatchesEnded())

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _evaluation_batch_start
    on_validation_batch_end = on_test_batch_end = _evaluation_batch_end
    on_validation_epoch_end = on_test_epoch_end = _evaluation_batches_end


def _pack_in(trainer: Trainer) -> list[PackCallback]:
    ours = [callback for callback in callbacks_of(trainer) if isinstance(callback, PackCallback)]
    has_own = any(each._concern is None and not each._is_from_environment for each in ours)
    return [each for each in ours if not (has_own and each._is_from_environment)]


def _owners(callbacks: Sequence[PackCallback]) -> dict[str, PackCallback]:
    """Find the callback for each concern. One that the user has listed replaces that part of ``NanWatch``."""
    listed: dict[str | None, PackCallback] = {}
    for callback in callbacks:
        if listed.setdefault(callback._concern, callback) is not callback:
            raise ValueError(f"The trainer has more than one {type(callback).__name__}. Pass only one.")
    return {name: owner for name in CHECKS if (owner := listed.get(name, listed.get(None))) is not None}


def _plan(callbacks: Sequence[PackCallback]) -> Plan:
    """Give each check the options of its own callback, apart from those that hold for the whole run."""
    given = [each.settings for each in callbacks]
    folders = {each.dirpath for each in given} - {None}
    if len(folders) > 1:
        raise ValueError(f"The callbacks share one incident log, but were given several `dirpath`s: {folders}.")
    owners = _owners(callbacks)
    main = owners.get("nonfinite", callbacks[0]).settings
    shared: dict[str, Any] = {
        "dirpath": next(iter(folders), None),
        "silence": [kind for each in given for kind in each.silence],
        "fatal": [kind for each in given for kind in each.fatal],
        "describe_sample": next(filter(None, (each.describe_sample for each in given)), None),
        "on_incident": next(filter(None, (each.on_incident for each in given)), None),
        "max_rollbacks": main.max_rollbacks,
    }
    options = {name: replace(owner.settings, **shared) for name, owner in owners.items()}
    checks = {check: options[name] for name in options for check in CHECKS[name]}
    asks_for_curves = any(each._concern == "curves" for each in callbacks)
    explain = explain_outside_loop if "exception" in owners else None
    return Plan(JobPlan(replace(main, **shared), options.get("hang"), asks_for_curves, explain, purpose_reader), checks)


def _plan_of_job(trainer: Trainer) -> JobPlan | None:
    ours = _pack_in(trainer)
    return _plan(ours).of_job if ours else None


lifetime.install(_plan_of_job)
