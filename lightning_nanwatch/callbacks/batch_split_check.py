"""Verifies how the data is split between the ranks."""

from collections.abc import Sequence

from lightning_nanwatch.callbacks.base import PackCallback
from lightning_nanwatch.records.options import PathLike


class BatchSplitCheck(PackCallback):
    """Checks that ranks get different data, in batches of the same form and size, and equally many of them.

    At the first step it logs each rank's device, batch size and number of batches. It reports ``duplicate_data``,
    ``batch_mismatch``, ``small_batch``, ``uneven_batches``, ``split_mismatch``, ``repeated_order``, ``padded_eval``,
    ``sampler_replaced`` and ``shared_rng``. It consumes none of your iterators or random numbers.

    Its other options are as for ``NanWatch``.

    Args:
        min_batch_size: A rank with fewer samples than this draws a warning, if the model has unsynced BatchNorm.

    Examples:
        >>> BatchSplitCheck(min_batch_size=8).min_batch_size
        8
    """

    _concern = "data_split"

    def __init__(
        self,
        *,
        min_batch_size: int = 4,
        dirpath: PathLike | None = None,
        silence: Sequence[str] = (),
        fatal: Sequence[str] = (),
    ) -> None:
        super().__init__(locals())
