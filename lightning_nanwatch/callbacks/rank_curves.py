"""Overlays each rank's own curves in TensorBoard."""

from collections.abc import Sequence

from lightning_nanwatch.callbacks.base import PackCallback
from lightning_nanwatch.records.options import PathLike


class RankCurves(PackCallback):
    """Writes a TensorBoard run ``rank_N`` for each rank under the trainer's log folder. Rank 0 does all the writing.

    The tags under ``nanwatch/`` are ``train_loss``, ``val_loss``, ``test_loss``, ``grad_norm``, ``batch_size``,
    ``step_time``, ``data_wait``, ``learning_rate``, ``memory``, and ``logged/NAME`` for what is tracked. Each layer has
    ``nanwatch_layers/grad_norm/MODULE``, and the steps before an incident are under ``nanwatch_lead_up/``. The run
    ``all_ranks`` has ``nanwatch_spread/...``, the heat maps, a Custom Scalars layout, and the incidents as text.

    Its other options are as for ``NanWatch``.

    Args:
        track: Keys of ``self.log``, or attribute names of torchmetrics metrics, to draw for each rank.
        max_rank_runs: With more ranks than this, the runs are ``band_min``, ``band_median`` and ``band_max``, and
            those of the ranks that incidents name.

    Examples:
        >>> RankCurves(track=["train_acc", "val_acc"]).track
        ('train_acc', 'val_acc')
    """

    _concern = "curves"

    def __init__(self, track: Sequence[str] = (), *, max_rank_runs: int = 16, dirpath: PathLike | None = None) -> None:
        super().__init__(locals())
