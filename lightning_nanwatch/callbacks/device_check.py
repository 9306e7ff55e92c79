"""Tests each rank's device and links on values whose answers are known."""

from collections.abc import Sequence
from functools import partial

from typing_extensions import override

from lightning_nanwatch.callbacks.base import Part, PathLike, is_count, require
from lightning_nanwatch.checks.device.reduction_audit import ReductionAudit
from lightning_nanwatch.doctor import device_probes
from lightning_nanwatch.doctor.link_test import link_test
from lightning_nanwatch.doctor.verdicts import device_incident
from lightning_nanwatch.engine.check import Monitor
from lightning_nanwatch.engine.session import Session


class DeviceCheck(Part):
    """Stops a fit on a device that computes wrongly (``device_fault``) or a link that alters values (``link_fault``).

    Before the first step, each rank runs a short form of ``nanwatch doctor`` in its own training thread. During
    training, an occasional checksum shows that the reduced gradient is the mean of the ranks' own. Only wrong values
    stop the run, and a test that cannot run is a warning. A pass shows only that these tests found nothing.

    Args:
        every_n_steps: The interval between checksums of the reduced gradient.
        dirpath: Where incidents go. By default ``nanwatch/`` in the trainer's log folder.
        silence: Kinds of incident that are neither reported nor stop the run. Their start-up test is left out.
        fatal: Kinds of incident that stop the run, even as warnings.

    Raises:
        ValueError: If an option has a value that it cannot take.

    Example:
        >>> DeviceCheck(every_n_steps=10).every_n_steps
        10
    """

    def __init__(
        self,
        *,
        every_n_steps: int = 100,
        dirpath: PathLike | None = None,
        silence: Sequence[str] = (),
        fatal: Sequence[str] = (),
    ) -> None:
        super().__init__(dirpath, silence, fatal)
        require(is_count(every_n_steps, 1), "every_n_steps", every_n_steps, "1 or more")
        self.every_n_steps = every_n_steps

    @override
    def _monitors(self, session: Session) -> list[Monitor]:
        if not session.fitting:
            return []
        audit = [ReductionAudit(session, self.every_n_steps)] if session.run.world_size > 1 else []
        return [_StartUpTest(session), *audit]


class _StartUpTest(Monitor):
    @override
    def start(self) -> None:
        run, responder = self.run, self.responder
        if responder.wants("device_fault"):
            responder.warn(run.agree("the devices", partial(device_probes.short_test, run.device), device_incident))
        if run.world_size > 1 and responder.wants("link_fault"):
            responder.warn(link_test(run))
