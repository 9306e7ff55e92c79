"""Names the rank that the others are waiting for."""

from collections.abc import Sequence

from lightning_nanwatch.callbacks.base import PackCallback
from lightning_nanwatch.records.options import PathLike


class HangWatchdog(PackCallback):
    """Reports each rank's step, phase and stack when no rank has moved for a while, and names the one furthest behind.

    It uses the c10d store, which still works when the process group is stuck. It also names a rank that has died,
    finds the first collective at which the ranks differ, and warns of collectives that cross without a hang. It
    watches from before the rendezvous until the process exits, and checks the launch and the files that ranks save.

    Its other options are as for ``NanWatch``.

    Args:
        hang_timeout: Seconds without progress after which it reports, and then ends every rank with exit code 1.
            By default it reports after 10 minutes, or half the backend's time-out if that is less, and ends nothing.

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
        super().__init__(locals())
