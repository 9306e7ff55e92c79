"""Stops, or skips, the step at which a NaN or an Inf would reach the model's state."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from typing_extensions import override

from lightning_nanwatch.callbacks.base import Part, PathLike, is_count, require, require_limits
from lightning_nanwatch.capture.buffers import Buffers
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.checks.nonfinite.diagnosis import DiagnosisSettings
from lightning_nanwatch.checks.nonfinite.evaluation import EvaluationWatch
from lightning_nanwatch.checks.nonfinite.guard import ACTIONS, GuardSettings, NonfinitePolicy
from lightning_nanwatch.checks.nonfinite.judge import judge_evaluation
from lightning_nanwatch.checks.nonfinite.last_checkpoint import leave_checkpoint
from lightning_nanwatch.checks.nonfinite.state import StateGuard
from lightning_nanwatch.checks.nonfinite.updates import UpdateGuard
from lightning_nanwatch.engine.check import Monitor
from lightning_nanwatch.engine.rollback import RollbackSettings
from lightning_nanwatch.engine.session import Session
from lightning_nanwatch.records.console import logger
from lightning_nanwatch.records.table import Table
from lightning_nanwatch.records.tally import Tally
from lightning_nanwatch.trainer import loops
from lightning_nanwatch.trainer.checkpoints import CheckpointGuard


class FiniteGuard(Part):
    """Checks each rank's loss, gradients, buffers and weights at every step, and names the rank where a fault began.

    Args:
        on_nonfinite: ``"raise"`` stops every rank with the state as before the step. ``"skip"`` drops the step on
            every rank and goes on. ``"rollback"`` also does, and goes back to a snapshot where state is already
            damaged. ``"warn"`` only reports.
        max_consecutive_skips: One more failing step in a row than this stops the run.
        max_skip_share: The run stops when more than this share of 100 consecutive steps would be skipped.
        snapshot_every_n_steps: How often a rollback's snapshot is taken. It lives in host memory.
        max_rollbacks: How often the run may go back to one snapshot before it stops.
        checkpoint_on_stop: Leave a checkpoint beside the incidents when the run is stopped with sound state.
        diagnose: After a failure, rerun ``training_step`` to find the line, the sample and the cause. Turn it off if
            the step has side effects outside the module.
        diagnosis_timeout: Seconds that the reruns for one incident may take.
        max_bundles: How many replay bundles a run may write. They contain training data; 0 turns them off.
        watch_layers: Also flag every module's output, to name the layer of a NaN that does not come again. This
            costs an op for each module at every step.
        dirpath: Where incidents go. By default ``nanwatch/`` in the trainer's log folder.
        silence: Kinds of incident that are neither reported nor stop the run.
        fatal: Kinds of incident that stop the run, even as warnings.

    Raises:
        ValueError: If an option has a value that it cannot take.

    Example:
        >>> FiniteGuard(on_nonfinite="skip").settings.on_nonfinite
        'skip'
    """

    _if_left_out = "This run is not guarded against NaN and Inf."

    def __init__(
        self,
        on_nonfinite: str = "raise",
        *,
        max_consecutive_skips: int = 10,
        max_skip_share: float = 0.25,
        snapshot_every_n_steps: int = 100,
        max_rollbacks: int = 5,
        checkpoint_on_stop: bool = True,
        diagnose: bool = True,
        diagnosis_timeout: float = 120.0,
        max_bundles: int = 3,
        watch_layers: bool = False,
        dirpath: PathLike | None = None,
        silence: Sequence[str] = (),
        fatal: Sequence[str] = (),
    ) -> None:
        super().__init__(dirpath, silence, fatal)
        require(on_nonfinite in ACTIONS, "on_nonfinite", on_nonfinite, f"one of {', '.join(map(repr, ACTIONS))}")
        require_limits(max_consecutive_skips, max_skip_share, diagnosis_timeout)
        require(is_count(max_bundles, 0), "max_bundles", max_bundles, "0 or more")
        diagnosis = DiagnosisSettings(bool(diagnose), diagnosis_timeout, max_bundles)
        require(is_count(snapshot_every_n_steps, 1), "snapshot_every_n_steps", snapshot_every_n_steps, "1 or more")
        require(is_count(max_rollbacks, 1), "max_rollbacks", max_rollbacks, "1 or more")
        rollback = RollbackSettings(snapshot_every_n_steps, max_rollbacks)
        self.settings = GuardSettings(
            on_nonfinite, max_consecutive_skips, max_skip_share, diagnosis, rollback, checkpoint_on_stop
        )
        self._tally, self._resumed = Tally(), False
        self.watch_layers = watch_layers

    @override
    def state_dict(self) -> dict[str, Any]:
        return self._tally.to_dict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._tally, self._resumed = Tally.from_dict(state_dict), True

    @override
    def _monitor(self, session: Session) -> Monitor | None:
        if not session.fitting:
            return _EvaluationGuard(session)
        if self.watch_layers:
            session.watcher.watch_layers()
        self._tally, self._resumed = self._tally if self._resumed else Tally(), False
        return _TrainingGuard(session, self.settings, self._tally)


class _EvaluationGuard(Monitor):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._watch = EvaluationWatch(self.run.device)
        self._post = self.responder.topic(
            "the evaluation", judge_evaluation, lambda each: (each.stage, each.path, *each.ranks[:8])
        )
        if (loop := loops.evaluation_loop(self.run.trainer)) is not None:
            loops.on_log(loop, self.run.patches, lambda name, value, _: self._watch.logged(name, value))

    @override
    def evaluation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        self._watch.begin_batch(batch_idx, dataloader_idx)

    @override
    def evaluation_batch_end(self, output: Any, batch: Any) -> None:
        self._watch.returned(output, batch)

    @override
    def evaluation_batches_end(self) -> None:
        self._watch.end_batches()

    @override
    def evaluation_end(self) -> None:
        def look() -> Any:
            self._watch.computed(loops.computed_results(self.run.trainer))
            faults = self._watch.take()
            return faults, Buffers(self.run.module, self.run.device).not_finite() if faults else {}

        self._post(look)


class _TrainingGuard(_EvaluationGuard):
    judges_every_table = True

    def __init__(self, session: Session, settings: GuardSettings, tally: Tally) -> None:
        super().__init__(session)
        run, watcher, responder, self._tally = self.run, session.watcher, self.responder, tally
        checkpoints = CheckpointGuard(run, session.lasting, responder.folder)
        self._policy = policy = NonfinitePolicy(run, watcher, responder, settings, tally, checkpoints)
        self._state = StateGuard(run, watcher, responder, policy)
        self._updates = UpdateGuard(run, watcher, responder, policy, self._state)
        self._leaves_checkpoint = settings.checkpoint_on_stop
        session.rollback_settings, session.tally = settings.rollback, tally
        if policy.action == "rollback":
            policy.rollback = session.rollback()

    @override
    def start(self) -> None:
        self.session.guard = self._updates
        self._policy.checkpoints.check_first(self._state.before_checkpoint)
        if self._leaves_checkpoint:
            self.responder.before_stop = partial(
                leave_checkpoint, self.run, self.session.watcher, self.responder.folder
            )
        self._updates.name_gaps()

    @override
    def judge(self, step: Step, table: Table) -> None:
        self._updates.judge_table(step, table)

    @override
    def evaluation_start(self) -> None:
        if not self.run.trainer.sanity_checking:
            self._state.between_loops()

    @override
    def epoch_end(self) -> None:
        self._state.between_loops()

    @override
    def loop_end(self, deadline: float) -> None:
        self._state.loop_end()

    @override
    def close(self, error: BaseException | None) -> None:
        self._state.close(error)
        if self._tally.overflows and self.run.rank == 0:
            logger.info(f"NanWatch: the GradScaler left out {self._tally.overflows} steps on overflow.")
