"""Overlays each rank's own curves in TensorBoard."""

from collections.abc import Sequence
from typing import Any

from typing_extensions import override

from lightning_nanwatch.callbacks.base import Part
from lightning_nanwatch.callbacks.options import PathLike, require, require_count


class RankCurves(Part):
    """Writes a TensorBoard run ``rank_N`` for each rank under the trainer's log folder. Rank 0 does all the writing.

    The tags under ``nanwatch/`` are ``train_loss``, ``val_loss``, ``test_loss``, ``grad_norm``, ``batch_size``,
    ``step_time``, ``data_wait``, and ``logged/NAME`` for what is tracked. The run ``all_ranks`` has
    ``nanwatch_spread/...`` for each of them, the heat map ``nanwatch/heat_map``, a Custom Scalars layout, and the
    incidents as text.

    Args:
        track: Keys of ``self.log``, or attribute names of torchmetrics metrics, to draw for each rank.
        max_rank_runs: With more ranks than this, the runs are ``band_min``, ``band_median`` and ``band_max``, and
            those of the ranks that incidents name.
        dirpath: The folder for incidents. The default is ``nanwatch/`` in the run's log folder, or a new one.

    Examples:
        >>> RankCurves(track=["train_acc", "val_acc"]).track
        ('train_acc', 'val_acc')
    """

    _check = "curves"

    def __init__(self, track: Sequence[str] = (), *, max_rank_runs: int = 16, dirpath: PathLike | None = None) -> None:
        super().__init__(dirpath)
        names = (track,) if isinstance(track, str) else track
        valid = isinstance(names, Sequence) and all(isinstance(name, str) for name in names)
        require(valid, "track", track, "a list of names: keys of `self.log`, or attribute names of metrics")
        require_count("max_rank_runs", max_rank_runs, 1)
        self.track, self.max_rank_runs = tuple(dict.fromkeys(names)), max_rank_runs

    @override
    def _options(self) -> dict[str, Any]:
        return {"track": self.track, "max_rank_runs": self.max_rank_runs}
