"""What one run of the command has recorded."""

from typing import Any

from lightning_nanwatch.parity.command.runs import Ending
from lightning_nanwatch.parity.probe.trace import Folder, Reading, Update


class Run:
    def __init__(self, ending: Ending) -> None:
        self.order = ending.order
        self.notes = ending.notes
        self.failure = ending.failure
        self._folder = Folder(ending.order.folder)
        self.traces = self._folder.traces()

    @property
    def updates(self) -> int:
        return min((each.compared_updates for each in self.traces), default=0)

    def update(self, number: int) -> list[Update]:
        """Each rank's record of it."""
        return [self._folder.load("update", number, each.rank) for each in self.traces]

    def main_readings(self) -> list[Reading]:
        return [each.readings[each.main] for each in self.traces if each.main is not None]

    def shares(self, backward_pass: int) -> list[Any]:
        """Each rank's ``Share`` for a backward pass of the first epoch, if the run has saved them."""
        places = [("share", each.main, backward_pass, each.rank) for each in self.traces]
        return [self._folder.load(*each) for each in places] if all(self._folder.has(*each) for each in places) else []
