"""The whole pack as one callback."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning_nanwatch.callbacks.base import PackCallback
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.options import Diagnose, PathLike


class NanWatch(PackCallback):
    """Runs every check of the pack, with one small collective at each step.

    A callback that is listed beside it, such as ``BatchSplitCheck(min_batch_size=8)``, replaces the built-in one.

    Args:
        on_nonfinite: ``"raise"`` stops every rank with the state as before the step. ``"skip"`` drops the step on
            every rank and goes on. ``"rollback"`` skips too, and restores a snapshot if the state is already
            damaged. ``"warn"`` only reports.
        sync_batchnorm: Take BatchNorm statistics from the whole global batch. This changes the maths.
        hang_timeout: Seconds without progress after which the run is reported and ended. Outside the loop
            it counts only while a rank waits for another. By default a hang is reported after 10 minutes, and nothing
            is ended.
        dirpath: The folder for incidents. The default is ``nanwatch/`` in the run's log folder, or a new one.
        on_spike: What to do when loss or gradients explode while still finite: ``"warn"``, ``"skip"``,
            ``"rollback"`` or ``"raise"``.
        track: Keys of ``self.log``, or attribute names of torchmetrics metrics, to draw for each rank.
        silence: Kinds of incident that are neither reported nor stop the run.
        fatal: Kinds of incident that stop the run, even as warnings.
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
        describe_sample: A function of a batch and a position in it, which returns the ``id`` of that sample. It is
            called only for an incident. By default the id is taken from a path, name or id field of the batch.
        on_incident: A function that is called with each ``Incident`` on rank 0, before any stop. It may be called on
            another thread, and an exception in it draws one warning.

    Raises:
        ValueError: If an option has a value that it cannot take.

    Examples:
        >>> NanWatch(on_nonfinite="ignore")  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        ValueError: `on_nonfinite` must be one of 'raise', 'skip', ..., got 'ignore'.
    """

    def __init__(
        self,
        on_nonfinite: str = "raise",
        sync_batchnorm: bool = False,
        hang_timeout: float | None = None,
        dirpath: PathLike | None = None,
        *,
        on_spike: str = "warn",
        track: Sequence[str] = (),
        silence: Sequence[str] = (),
        fatal: Sequence[str] = (),
        max_consecutive_skips: int = 10,
        max_skip_share: float = 0.25,
        snapshot_every_n_steps: int = 100,
        max_rollbacks: int = 5,
        checkpoint_on_stop: bool = True,
        diagnose: Diagnose = True,
        diagnosis_timeout: float = 120.0,
        max_bundles: int = 3,
        watch_layers: bool = False,
        describe_sample: Callable[[Any, int], str] | None = None,
        on_incident: Callable[[Incident], Any] | None = None,
    ) -> None:
        super().__init__(locals())
