"""Verifies that the ranks still hold one model."""

from collections.abc import Sequence

from lightning_nanwatch.callbacks.base import PackCallback
from lightning_nanwatch.records.options import PathLike


class ReplicaCheck(PackCallback):
    """Compares parameters, buffers and optimizers across ranks, and reports a difference as ``replica_drift``.

    Parameters are compared after two updates, at an interval, and at each epoch's end, and the incident names the
    first that differs. Learning rates are compared at every step.

    Optimizer state is compared before the first update, and buffers at the first steps and at the interval. Running
    statistics, shards, whatever DDP ignores, and post-local SGD differ by design and are left out.

    Its other options are as for ``NanWatch``.

    Args:
        every_n_steps: The interval between comparisons. A comparison reads the weights a few times over.

    Examples:
        >>> ReplicaCheck(every_n_steps=10, fatal=["replica_drift"]).every_n_steps
        10
    """

    _concern = "replicas"

    def __init__(
        self,
        *,
        every_n_steps: int = 200,
        dirpath: PathLike | None = None,
        silence: Sequence[str] = (),
        fatal: Sequence[str] = (),
    ) -> None:
        super().__init__(locals())
