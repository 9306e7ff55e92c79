"""Names the rank that the others are waiting for."""

from collections.abc import Sequence

from lightning_nanwatch.callbacks.base import PackCallback
from lightning_nanwatch.records.options import PathLike


class HangWatchdog(PackCallback):
    """Reports each rank's step, phase and stack when no rank has moved for a while, and names the one furthest behind.

    It uses the c10d store, which still works when the process group is stuck. It also names a rank that has died,
    finds the first collective at which the ranks differ, and warns of collectives that cross without a hang.

    Args:
        hang_timeout: Seconds without progress after which it reports, and then ends every rank with exit code 1.
            By default it reports after 10 minutes, or half the backend's time-out if that is less, and ends nothing.
        dirpath: The folder for incidents. The default is ``nanwatch/`` in the run's log folder, or a new one.
        silence: Kinds of incident that are neither reported nor stop the run.
        fatal: Kinds of incident that stop the run, even as warnings.

    Examples:
        >>> HangWatchdog(hang_timeout=300).hang_timeout
        300
    """

    _concern = "hang"

    def __init__(
        self,
        hang_timeout: float | None = None,
        *,
        dirpath: PathLike | None = None,
        silence: Sequence[str] = (),
        fatal: Sequence[str] = (),
    ) -> None:
        super().__init__(hang_timeout=hang_timeout, dirpath=dirpath, silence=silence, fatal=fatal)
