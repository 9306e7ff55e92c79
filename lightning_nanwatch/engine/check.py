"""The part of a callback that lives for one run."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.comm.exchange import Row
from lightning_nanwatch.records.table import Table

if TYPE_CHECKING:
    from lightning_nanwatch.engine.session import Session


class Monitor:
    """Only the hooks marked *together* may call ``run.agree``, since all ranks are known to reach them at once.

    Elsewhere the ranks may be far apart, even in different epochs, so they compare through ``responder.topic``.
    An exception in a hook is turned into a warning.
    """

    #: The columns that ``measure`` may set to a number, and those that it may set to True.
    columns: tuple[str, ...] = ()
    switches: tuple[str, ...] = ()
    #: Whether ``judge`` also gets a table in which some rank's row is incomplete or belongs to a dropped step.
    judges_every_table = False

    def __init__(self, session: "Session") -> None:
        self.session, self.run, self.responder = session, session.run, session.responder

    def start(self) -> None:
        """Together."""

    def epoch_start(self) -> None:
        """It is also called where an epoch is resumed."""

    def fetch(self) -> None:
        """The loop goes for another batch."""

    def batch_start(self, step: Step) -> None:
        pass

    def batch_end(self, step: Step, loss: Tensor | None) -> None:
        """``training_step`` has returned this loss."""

    def backward_start(self, step: Step) -> None:
        pass

    def measure(self, step: Step, row: Row) -> None:
        """Add this rank's numbers, without waiting for the device."""

    def exchanged(self, step: Step, table: Table) -> None:
        """Together, with every table and before any monitor judges it."""

    def judge(self, step: Step, table: Table) -> None:
        """Together, before the optimizer acts. Not called once an earlier monitor has dropped the step."""

    def epoch_end(self) -> None:
        pass

    def evaluation_start(self) -> None:
        pass

    def evaluation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        pass

    def evaluation_batch_end(self, output: Any, batch: Any) -> None:
        pass

    def evaluation_batches_end(self) -> None:
        """Before the module's own end-of-epoch hook."""

    def evaluation_end(self) -> None:
        pass

    def train_end(self) -> None:
        """Lightning calls ``on_train_end``."""

    def loop_end(self, deadline: float) -> None:
        """This rank's loop has returned. It may wait for the others until ``time.monotonic()`` reaches the deadline."""

    def last_meeting(self) -> None:
        """Together, after the loop. It is not called if some rank does not finish within a few seconds."""

    def failed(self, error: BaseException) -> None:
        """This rank is leaving on an error that is not ours."""

    def close(self, error: BaseException | None) -> None:
        pass


HOOKS = [name for name, value in vars(Monitor).items() if callable(value) and not name.startswith("_")]
