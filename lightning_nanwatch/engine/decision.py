"""What happens to a step."""

from dataclasses import dataclass
from enum import Enum

from lightning_nanwatch.records.tally import Tally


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


APPLY = Decision(Action.APPLY)


@dataclass(frozen=True)
class Response:
    """What the user wants done when a check finds harm, and how often a step may be skipped for it."""

    option: str  # This is the name of the user's option, for messages.
    action: Action
    max_consecutive_skips: int
    max_skip_share: float
    tally: Tally | None = None  # With a tally, all optimizers share one budget of skips, which checkpoints keep.
