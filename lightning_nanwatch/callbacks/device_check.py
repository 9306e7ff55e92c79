"""Tests each rank's device and links on values whose answers are known."""

from collections.abc import Sequence

from lightning_nanwatch.callbacks.base import PackCallback
from lightning_nanwatch.records.options import PathLike


class DeviceCheck(PackCallback):
    """Stops a fit on a device that computes wrongly (``device_fault``) or a link that alters values (``link_fault``).

    Before the first step, each rank runs a short form of ``nanwatch doctor`` in its own training thread. During
    training, an occasional checksum shows that the reduced gradient is the mean of the ranks' own. Only wrong values
    stop the run, and a test that cannot run is a warning. A pass shows only that these tests found nothing.

    Its other options are as for ``NanWatch``.

    Args:
        every_n_steps: The interval between checksums of the reduced gradient.

    Examples:
        >>> DeviceCheck(every_n_steps=10).every_n_steps
        10
    """

    _concern = "device"

    def __init__(
        self,
        *,
        every_n_steps: int = 100,
        dirpath: PathLike | None = None,
        silence: Sequence[str] = (),
        fatal: Sequence[str] = (),
    ) -> None:
        super().__init__(locals())
