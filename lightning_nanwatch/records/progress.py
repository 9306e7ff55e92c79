"""Where a rank is in its run, as its heartbeat tells the other ranks."""

from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_nanwatch.records.memory import UNKNOWN, Memory


class Place(NamedTuple):
    """The part of a rank's progress that is noted with each of its collectives."""

    position: int = 0
    passes: int = 0
    backward_passes: int = 0
    has_left_loop: bool | None = False
    evaluations: int = 0
    evaluation_batches: int = 0
    evaluation_length: int = 0
    is_in_evaluation_batch: bool = False


@dataclass
class Progress:
    """A rank's place in its run. The training thread writes it, and ``moves`` goes up with every change of phase."""

    moves: int = 0
    phase: str = "setup"
    stage: str = "setup"
    is_sanity_check: bool = False
    step: int = 0
    epoch: int = 0
    batch_idx: int | None = None
    passes: int = 0  # This counts the passes over the training data since this run began.
    batches: int = 0  # This counts the batches begun in this pass.
    #: This is 2n when the loop has asked for its nth batch, and 2n + 1 once it has begun that batch. Ranks that train
    #: together have the same position, even when they are in different epochs.
    position: int = 0
    history: tuple[tuple[int, int], ...] = ()  # It pairs recent positions with their counts of collectives.
    needs_peers: bool = False  # This is true if the rank's batches average their gradients with the other ranks'.
    exchanges: int = 0
    decisions: int = 0  # This counts the times that the ranks have finished judging together.
    waits_at: str = ""  # This is where the rank last asked whether the others have gone on.
    ends_on: str = "data"  # This is what ended the epoch or run: "data", "should_stop" or "max_steps".
    collectives: int = 0  # The heartbeat counts the collectives that the rank has begun.
    is_computing: bool = False  # The rank has not finished its own part of a backward pass.
    backward_passes: int = 0  # This counts those of the latest batch.
    has_left_loop: bool | None = False  # The user's own loop over its batches has ended. None means unknown.
    is_in_script: bool = False  # It runs a script's own code, and no block shows where that script's training ends.
    #: It has called DDP's wrapper for this many batches that then had no backward pass. The last was at this line.
    left_out: tuple[int, str] = (0, "")
    evaluations: int = 0  # This counts the validations and tests that have begun.
    evaluation_batches: int = 0  # The latest of them has begun this many batches.
    evaluation_length: int = 0  # It has this many in all, or 0 if that is unknown.
    is_in_evaluation_batch: bool = False
    indices: list[int] = field(default_factory=list)  # These are the dataset indices of the latest training batch.

    state: str = "running"  # The others are "finished", "stopped" and "failed".
    is_in_loop: bool = True
    finished: bool = False  # The rank has been through its group's loop.
    has_left: bool = False  # The rank has exited in good order, or has destroyed its process group.
    allowance: float = 0.0  # This phase may take this many seconds more than the time-out.

    # The heartbeat writes the rest.
    beat: int = 0
    idle: float = 0.0  # This is the time since the last move, in seconds.
    timeout: float = 0.0  # A wait in the process group that the rank has used last is a hang after this long.
    is_waiting: bool = False  # The rank is outside a loop, and waits for a peer.
    source: str | None = None  # The user's code was recently at this line.
    memory: Memory = UNKNOWN

    def enter(self, phase: str) -> None:
        self.phase = phase
        self.moves += 1

    @property
    def place(self) -> Place:
        return Place(
            self.position,
            self.passes,
            self.backward_passes,
            self.has_left_loop,
            self.evaluations,
            self.evaluation_batches,
            self.evaluation_length,
            self.is_in_evaluation_batch,
        )

    @property
    def should_move(self) -> bool:
        """Whether it is a hang if this rank stays where it is, although no other rank waits for it."""
        return self.is_in_loop and not (self.is_in_script and self.has_left_loop is not False)

    @property
    def is_needed(self) -> bool:
        """Whether the other ranks cannot finish their run without this one."""
        return self.state == "running" and self.phase != "teardown" and not self.has_left

    @property
    def point(self) -> str:
        """A name for this point of the run, which is the same on all ranks that are at it."""
        return f"{self.position}/{self.exchanges}"

    def advance(self, has_batch: bool, collectives: int) -> None:
        """Note that the loop asks for another batch or, if ``has_batch``, has begun the one that it asked for."""
        self.position = self.position | 1 if has_batch else (self.position | 1) + 1
        self.backward_passes = 0
        self.history = (*self.history[-15:], (self.position, collectives))

    def went_on_after(self, position: int, collectives: int) -> bool:
        """Whether this rank moved beyond ``position`` when it had made exactly this many collectives."""
        return any(later > position and made == collectives for later, made in self.history)

    def begin_pass(self, step: int, epoch: int) -> None:
        self.batches = 0
        self.batch_idx = None
        self.passes += 1
        self.step = step
        self.epoch = epoch
        self.enter("start of epoch")
