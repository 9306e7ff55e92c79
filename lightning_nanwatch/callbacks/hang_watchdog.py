"""Names the rank that the others are waiting for."""

from collections.abc import Sequence
from typing import Any

from typing_extensions import override

from lightning_nanwatch.callbacks.base import Part
from lightning_nanwatch.callbacks.options import PathLike, is_number, require


class HangWatchdog(Part):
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

    _check = "hang"

    def __init__(
        self,
        hang_timeout: float | None = None,
        *,
        dirpath: PathLike | None = None,
        silence: Sequence[str] = (),
        fatal: Sequence[str] = (),
    ) -> None:
        super().__init__(dirpath, silence, fatal)
        valid = hang_timeout is None or (is_number(hang_timeout) and 0 < hang_timeout < 1e8)
        require(valid, "hang_timeout", hang_timeout, "a number of seconds above 0, or None")
        self.hang_timeout = hang_timeout

    @override
    def _options(self) -> dict[str, Any]:
        return {"timeout": self.hang_timeout}
