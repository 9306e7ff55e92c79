"""Stops, or skips, the step at which a NaN or an Inf would reach the model's state."""

from collections.abc import Sequence

from lightning_nanwatch.callbacks.base import PackCallback
from lightning_nanwatch.records.options import Diagnose, PathLike


class FiniteGuard(PackCallback):
    """Checks each rank's loss, gradients, buffers and weights at every step, and names the rank where a fault began.

    Args:
        on_nonfinite: ``"raise"`` stops every rank with the state as before the step. ``"skip"`` drops the step on
            every rank and goes on. ``"rollback"`` skips too, and restores a snapshot if the state is already
            damaged. ``"warn"`` only reports.
        max_consecutive_skips: More failing steps in a row than this stop the run.
        max_skip_share: The run stops when more than this share of 100 consecutive steps would be skipped.
        snapshot_every_n_steps: The interval between the snapshots for a rollback, which are kept in host memory.
        max_rollbacks: How often the run may go back to one snapshot before it stops.
        checkpoint_on_stop: Leave a checkpoint beside the incidents when the run is stopped with sound state.
        diagnose: Rerun a step that is stopped, skipped or rolled back, to find the line, the sample and the cause.
            ``"always"`` also reruns for warnings, which suits only a step with no effects outside the module.
        diagnosis_timeout: Seconds that the reruns for one incident may take.
        max_bundles: How many replay bundles a run may write. They contain training data; 0 turns them off.
        watch_layers: Also check every module's output, to name the layer of a NaN that does not recur. This
            costs an op for each module at every step.
        dirpath: The folder for incidents. The default is ``nanwatch/`` in the run's log folder, or a new one.
        silence: Kinds of incident that are neither reported nor stop the run.
        fatal: Kinds of incident that stop the run, even as warnings.

    Raises:
        ValueError: If an option has a value that it cannot take.

    Examples:
        >>> FiniteGuard(on_nonfinite="skip").settings.on_nonfinite
        'skip'
    """

    _concern = "nonfinite"

    def __init__(
        self,
        on_nonfinite: str = "raise",
        *,
        max_consecutive_skips: int = 10,
        max_skip_share: float = 0.25,
        snapshot_every_n_steps: int = 100,
        max_rollbacks: int = 5,
        checkpoint_on_stop: bool = True,
        diagnose: Diagnose = True,
        diagnosis_timeout: float = 120.0,
        max_bundles: int = 3,
        watch_layers: bool = False,
        dirpath: PathLike | None = None,
        silence: Sequence[str] = (),
        fatal: Sequence[str] = (),
    ) -> None:
        super().__init__(
            on_nonfinite=on_nonfinite,
            max_consecutive_skips=max_consecutive_skips,
            max_skip_share=max_skip_share,
            snapshot_every_n_steps=snapshot_every_n_steps,
            max_rollbacks=max_rollbacks,
            checkpoint_on_stop=checkpoint_on_stop,
            diagnose=diagnose,
            diagnosis_timeout=diagnosis_timeout,
            max_bundles=max_bundles,
            watch_layers=watch_layers,
            dirpath=dirpath,
            silence=silence,
            fatal=fatal,
        )
