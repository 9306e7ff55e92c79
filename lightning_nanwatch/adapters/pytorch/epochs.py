"""Counts the epochs and batches of a user's own loop, by the passes over its main loader."""

from torch import Tensor

from lightning_nanwatch.adapters.pytorch.data import PlainData
from lightning_nanwatch.capture.loop import BatchPlace
from lightning_nanwatch.engine.session import Session


class EpochCounter:
    def __init__(self, session: Session, data: PlainData) -> None:
        self._session = session
        self._data = data
        self._is_open = False
        self.next_epoch = 0
        self.next_batch = 0

    def begin_batch(self, tensors: list[Tensor]) -> BatchPlace:
        """Find the loader's batch that has these tensors, and begin an epoch with it if one is due."""
        session = self._session
        data = self._data
        with session.group.errors.tolerated("find a batch's loader"):
            if data.take(tensors):
                self.end_epoch()
        if not self._is_open:
            self._is_open = True
            self.next_batch = 0
            self.next_epoch += 1
            session.begin_epoch(self.next_epoch - 1)
        session.group.progress.has_left_loop = False if data.shows_end else None
        is_same_batch = data.current is None and self.next_batch and data.is_taken_again
        if data.current is not None:
            session.recorder.data_wait.add(data.current.seconds)
        if data.current is not None and data.current.number > self.next_batch:
            self.next_batch = data.current.number
        elif not is_same_batch:
            self.next_batch += 1
        return BatchPlace(self.next_batch - 1, data.ends_epoch)

    def end_epoch(self) -> None:
        if self._is_open:
            self._is_open = False
            self._session.end_epoch()
