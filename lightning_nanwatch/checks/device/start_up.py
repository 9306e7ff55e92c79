"""The short form of ``nanwatch doctor`` that each rank runs before the first step."""

from collections.abc import Iterator
from functools import partial

from lightning_nanwatch.capture.events import RunStarted, on_event
from lightning_nanwatch.doctor import device_probes
from lightning_nanwatch.doctor.link_test import link_test
from lightning_nanwatch.doctor.verdicts import device_incident
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.records.finding import Finding, findings


class StartUpTest(Check):
    @on_event
    def _test(self, event: RunStarted) -> Iterator[Finding]:
        group = self.group
        if self.responder.wants("device_fault"):
            test = partial(device_probes.short_test, group.device)
            yield from findings(group.agree("the devices", test, device_incident))
        if group.world_size > 1 and self.responder.wants("link_fault"):
            yield from findings(link_test(group))
