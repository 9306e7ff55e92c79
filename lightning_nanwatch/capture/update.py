"""The question that the gate asks the engine, and the answer."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch.optim import Optimizer

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.records.table import Table


class Update(NamedTuple):
    """An update of the weights that is to be decided. The engine fills in the last four fields."""

    step: Step
    #: This is about to step. It is None straight after a backward pass, if the user's code chooses when to step.
    optimizer: Optimizer | None = None
    #: The update is no part of the training step, as that of a probe is. It then has an empty step of its own.
    is_side: bool = False
    is_in_backward: bool = False
    scaler_follows: bool = False  # A ``GradScaler`` will leave the update out if its gradients have overflowed.
    table: Table = Table.of(dropped=[0], unmeasured=[0], weights=[0], loss=[0])
    is_shared: bool = False  # All ranks are reading this table now. Otherwise it has only this rank's row.
    gradient_norm: float = 0.0  # This is the norm of what the optimizer would apply on this rank.
    local: Mapping[str, np.ndarray] = {}  # These vectors have come to the host with the table.

    @property
    def is_due(self) -> bool:
        return self.optimizer is not None


class Action(Enum):
    """Each value is the ``action`` that an incident records, and the word by which a user asks for it."""

    APPLY = "warn"
    SKIP = "skip"
    ROLL_BACK = "rollback"
    STOP = "raise"


@dataclass(frozen=True)
class Decision:
    action: Action
    limit: str | None = None  # This says why the run stops although the user asked for it to go on.
    restores_snapshot: bool = False  # A run that stops after too many rollbacks still goes back first.

    @cached_property
    def applies(self) -> bool:
        return self.action is Action.APPLY


APPLY = Decision(Action.APPLY)
SKIP = Decision(Action.SKIP)
