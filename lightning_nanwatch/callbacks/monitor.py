"""The part of a callback that lives for one run."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_nanwatch.records.table import Table
from lightning_nanwatch.runtime.exchange import Row
from lightning_nanwatch.runtime.step import Step

if TYPE_CHECKING:
    from lightning_nanwatch.callbacks.session import Session


class Monitor:
    """Hooks marked *together* are reached by all ranks at the same point, and only they may call ``run.agree``.

    An exception in a hook is turned into a warning.
    """

    #: The columns that ``measure`` may set.
    columns: tuple[str, ...] = ()

    def __init__(self, session: "Session") -> None:
        self.session, self.run, self.responder = session, session.run, session.responder

    def start(self) -> None:
        """Together."""

    def epoch_start(self) -> None:
        """Together, also where an epoch is resumed."""

    def batch_start(self, step: Step) -> None:
        pass

    def batch_end(self, step: Step, loss: Tensor | None) -> None:
        """``training_step`` has returned this loss."""

    def measure(self, step: Step, row: Row) -> None:
        """Add this rank's numbers, without waiting for the device."""

    def judge(self, step: Step, table: Table) -> None:
        """Together, before the optimizer acts. Not called once an earlier monitor has dropped the step."""

    def data_end(self) -> None:
        """This rank has had the epoch's last batch. The others may have more."""

    def epoch_end(self) -> None:
        """Together."""

    def evaluation_start(self) -> None:
        """Together."""

    def evaluation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        pass

    def evaluation_batch_end(self, output: Any, batch: Any) -> None:
        pass

    def evaluation_batches_end(self) -> None:
        """Before the module's own end-of-epoch hook."""

    def evaluation_end(self) -> None:
        """Together."""

    def failed(self, error: BaseException) -> None:
        """This rank is leaving on an error that is not ours."""

    def close(self, error: BaseException | None) -> None:
        pass


HOOKS = [name for name, value in vars(Monitor).items() if callable(value) and not name.startswith("_")]
