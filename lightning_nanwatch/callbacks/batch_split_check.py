"""Verifies how the data is split between the ranks."""

from collections.abc import Sequence
from typing import Any

from typing_extensions import override

from lightning_nanwatch.callbacks.base import Part
from lightning_nanwatch.callbacks.options import PathLike, is_count, require


class BatchSplitCheck(Part):
    """Checks that ranks get different data, in batches of like form and size, and equally many of them.

    It prints who trains on how much at the first step, and reports ``duplicate_data``, ``batch_mismatch``,
    ``small_batch``, ``uneven_batches``, ``split_mismatch``, ``repeated_order``, ``padded_eval`` and ``shared_rng``.
    It uses up none of the user's iterators or random numbers.

    Args:
        min_batch_size: Fewer samples than this on a rank, ahead of unsynced BatchNorm, draw a warning.
        dirpath: Where incidents go. By default ``nanwatch/`` in the trainer's log folder.
        silence: Kinds of incident that are neither reported nor stop the run.
        fatal: Kinds of incident that stop the run, even as warnings.

    Example:
        >>> BatchSplitCheck(min_batch_size=8).min_batch_size
        8
    """

    _check = "data_split"

    def __init__(
        self,
        *,
        min_batch_size: int = 4,
        dirpath: PathLike | None = None,
        silence: Sequence[str] = (),
        fatal: Sequence[str] = (),
    ) -> None:
        super().__init__(dirpath, silence, fatal)
        require(is_count(min_batch_size, 1), "min_batch_size", min_batch_size, "1 or more")
        self.min_batch_size = min_batch_size

    @override
    def _options(self) -> dict[str, Any]:
        return {"min_batch_size": self.min_batch_size}
