"""What the pack's callbacks have in common: finding each other, and passing Lightning's hooks to their session."""

import os
from collections.abc import Sequence
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_only
from typing_extensions import override

from lightning_nanwatch.engine.check import Monitor
from lightning_nanwatch.engine.responder import Rules
from lightning_nanwatch.engine.session import Session
from lightning_nanwatch.records.console import logger
from lightning_nanwatch.trainer.both_lightnings import EitherCallback
from lightning_nanwatch.utils.patches import Patches

PathLike = str | os.PathLike

#: Curves come first so that they include a failing step, and the guard next so that a dropped step misleads no check.
_ORDER = ("SyncBatchNorm", "RankCurves", "FiniteGuard")


def require(valid: bool, option: str, value: object, expected: str) -> None:
    if not valid:
        raise ValueError(f"`{option}` must be {expected}, got {value!r}.")


def is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def is_count(value: object, least: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def require_limits(max_consecutive_skips: int, max_skip_share: float, diagnosis_timeout: float) -> None:
    in_a_row, share, seconds = max_consecutive_skips, max_skip_share, diagnosis_timeout
    require(is_count(in_a_row, 0), "max_consecutive_skips", in_a_row, "0 or more")
    require(is_number(share) and 0 <= share <= 1, "max_skip_share", share, "between 0 and 1")
    require(is_number(seconds) and seconds > 0, "diagnosis_timeout", seconds, "a number of seconds above 0")


class PackCallback(EitherCallback):
    """Of the pack's callbacks in a trainer, the first holds the session and the others only give it settings."""

    _session: Session | None = None
    _has_said_so = False

    def __init__(self, dirpath: PathLike | None = None, silence: Sequence[str] = (), fatal: Sequence[str] = ()) -> None:
        local = dirpath is None or (isinstance(dirpath, (str, os.PathLike)) and "://" not in os.fspath(dirpath))
        require(local, "dirpath", dirpath, "the path of a local folder")
        self.dirpath = None if dirpath is None else os.fspath(dirpath)
        self.rules = Rules.of(silence, fatal)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None}

    def _parts(self) -> Sequence["Part"]:
        raise NotImplementedError

    @override
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end_session()
        callbacks = [callback for callback in trainer.callbacks if isinstance(callback, PackCallback)]
        if callbacks[0] is self:
            self._session = Session(trainer, callbacks, _choose_parts(callbacks))

    @override
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end_session()

    @override
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        ours = [callback for callback in trainer.callbacks if isinstance(callback, PackCallback)]
        if ours[0] is self and not any(callback._session for callback in ours):
            self._cannot_guard("it was added after the trainer's set-up, or its `setup` was not called")

    @override
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._pass_on("train_end")

    def on_after_setup(self, *args: Any, **kwargs: Any) -> None:
        """Fabric calls this, and a Trainer never does."""
        self._cannot_guard("it needs a Lightning Trainer, and does not work under Fabric")

    on_after_optimizer_step = on_after_setup  # Fabric calls this one even if no module was set up

    def _cannot_guard(self, reason: str) -> None:
        if not self._has_said_so and getattr(rank_zero_only, "rank", 0) == 0:
            logger.warning(
                f"NanWatch warning: {type(self).__name__} does not guard or check this run, because {reason}."
            )
        self._has_said_so = True

    def _end_session(self) -> None:
        if self._session is not None:
            self._session.lasting.close()
            self._session = None

    def _pass_on(self, hook: str, *args: Any) -> None:
        if self._session is not None:
            self._session.each(hook, *args)

    def _evaluation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._session is not None and self._session.monitors:
            self._session.run.begin_evaluation_batch(batch_idx)
            self._session.each("evaluation_batch_start", batch, batch_idx, dataloader_idx)

    def _evaluation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._pass_on("evaluation_batch_end", outputs, batch)

    def _evaluation_batches_end(self, trainer: Any, pl_module: Any) -> None:
        self._pass_on("evaluation_batches_end")

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _evaluation_batch_start
    on_validation_batch_end = on_test_batch_end = _evaluation_batch_end
    on_validation_epoch_end = on_test_epoch_end = _evaluation_batches_end


class Part(PackCallback):
    """A callback with one concern."""

    #: What the user is told if this part cannot be set up.
    _if_left_out = "Training goes on without its checks."
    #: A part that changes the maths cannot be left out, so an error in its set-up is raised.
    _changes_training = False

    @override
    def _parts(self) -> Sequence["Part"]:
        return [self]

    def _prepare(self, trainer: Any, lasting: Patches) -> None:
        """Called before the strategy wraps the model."""

    def _monitor(self, session: Session) -> Monitor | None:
        raise NotImplementedError

    def _monitors(self, session: Session) -> list[Monitor]:
        return [] if (monitor := self._monitor(session)) is None else [monitor]


def _concern(part: Part) -> str:
    """The name of the pack's class that ``part`` is an instance of."""
    return next(each for each in type(part).__mro__ if Part in each.__bases__).__name__


def _choose_parts(callbacks: Sequence[PackCallback]) -> list[Part]:
    """One part for each concern. One that the user has listed takes the place of ``NanWatch``'s own."""
    chosen: dict[str, Part] = {}
    for alone in (False, True):
        parts = [part for each in callbacks if isinstance(each, Part) == alone for part in each._parts()]
        concerns = [_concern(part) for part in parts]
        if twice := next((name for name in concerns if concerns.count(name) > 1), None):
            raise ValueError(f"The trainer has more than one {twice if alone else 'NanWatch'}. Pass only one.")
        chosen |= zip(concerns, parts, strict=True)
    return [chosen[name] for name in sorted(chosen, key=lambda name: ((*_ORDER, name).index(name), name))]
