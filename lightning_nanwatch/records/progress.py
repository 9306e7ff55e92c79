"""Where a rank is in its run, as its heartbeat tells the other ranks."""

from dataclasses import dataclass


@dataclass
class Progress:
    """Where a rank is. Its training thread writes it, and ``moves`` goes up with every change of phase."""

    moves: int = 0
    phase: str = "setup"
    stage: str = "setup"
    is_sanity_check: bool = False
    step: int = 0
    epoch: int = 0
    batch_idx: int | None = None
    passes: int = 0  # over the training data, since this run began
    batches: int = 0  # begun in this pass
    #: Twice the times that the loop has gone for another batch, plus 1 once it has begun the latest. Ranks that train
    #: together have the same position, even when they are in different epochs.
    position: int = 0
    trail: tuple[tuple[int, int], ...] = ()  # the latest positions, each with the collectives made before it
    needs_peers: bool = False  # its batches average their gradients with the other ranks'
    exchanges: int = 0
    decisions: int = 0  # times that the ranks have come together, judged, and parted again
    waits_at: str = ""  # where it last asked whether the others have gone on
    ends_on: str = "data"  # what ended its epoch or run: "data", "should_stop" or "max_steps"
    beat: int = 0
    idle: float = 0.0  # seconds since the last move

    def enter(self, phase: str) -> None:
        self.phase = phase
        self.moves += 1

    @property
    def finished(self) -> bool:
        return self.phase == "finished"

    @property
    def point(self) -> str:
        """A name for this point of the run, which is the same on all ranks that are at it."""
        return f"{self.position}/{self.exchanges}"

    def advance(self, has_batch: bool, collectives: int) -> None:
        """Note that the loop goes for another batch, or has begun the one that it went for."""
        self.position = self.position | 1 if has_batch else (self.position | 1) + 1
        self.trail = (*self.trail[-15:], (self.position, collectives))

    def went_on_after(self, position: int, collectives: int) -> bool:
        """Whether this rank moved beyond ``position`` when it had made just this many collectives."""
        return any(later > position and made == collectives for later, made in self.trail)

    def begin_pass(self, step: int, epoch: int) -> None:
        self.batches, self.batch_idx = 0, None
        self.passes += 1
        self.step, self.epoch = step, epoch
        self.enter("start of epoch")
