"""The short form of ``nanwatch doctor`` that each rank runs before the first step."""

from functools import partial

from typing_extensions import override

from lightning_nanwatch.doctor import device_probes
from lightning_nanwatch.doctor.link_test import link_test
from lightning_nanwatch.doctor.verdicts import device_incident
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.records.finding import findings


class StartUpTest(Check):
    @override
    def start(self) -> None:
        group = self.group
        if self.responder.wants("device_fault"):
            test = partial(device_probes.short_test, group.device)
            self.submit(*findings(group.agree("the devices", test, device_incident)))
        if group.world_size > 1 and self.responder.wants("link_fault"):
            self.submit(*findings(link_test(group)))
