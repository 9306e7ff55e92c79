"""What the checks of one run have learnt, and other checks or the checkpoints depend on."""

from collections.abc import Hashable
from dataclasses import dataclass, field


@dataclass
class Damage:
    is_in_state: bool = False  # While this is set, no good checkpoint is overwritten or removed.
    #: In a run that only warns, this is the key of the finding whose damage is still there.
    ongoing: Hashable = None
    spoiled_buffers: set[str] = field(default_factory=set)  # These are not finite, and are no running statistics.
    bad_from_start: str | None = None  # This describes a buffer that was not finite on some rank as the run began.
    failed_indices: set[int] = field(default_factory=set)  # These dataset indices have made a training step fail.
    awaits_rollback: bool = False  # This rank has gone back alone, so its weights differ until the others follow.
