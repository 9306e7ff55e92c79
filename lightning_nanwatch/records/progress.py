"""What a rank says about itself when the ranks compare notes."""

from dataclasses import dataclass, field


@dataclass
class Progress:
    """Where a rank is. Its training thread writes it, and ``moves`` goes up with every change of phase."""

    moves: int = 0
    phase: str = "setup"
    stage: str = "setup"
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


@dataclass(frozen=True)
class RankStatus:
    """A rank in a run that has stopped moving. ``stack`` is ``(file, line, function)``, innermost first."""

    progress: Progress
    state: str = "alive"  # or "silent", with no heartbeat, or "dead", or "finished"
    stack: tuple[tuple[str, int, str], ...] = ()
    collectives: int = 0


@dataclass(frozen=True)
class Replica:
    hashes: dict[str, int]  # of each parameter that should be the same on every rank
    learning_rates: list[float]
    unreduced: list[str] = field(default_factory=list)  # parameters that learn, unknown to DDP
    update_times: int = 0  # a hash of the batches at which it has stepped an optimizer
    local_updates: bool = False  # some of them were on gradients that were meant to stay this rank's own


@dataclass(frozen=True)
class Contents:
    """A dataset's identity, as far as it shows without loading a sample."""

    length: int
    rows: tuple[int, ...] = ()  # hashes of a few stored rows
    settings: int = 0  # hash of its plain attributes


@dataclass(frozen=True)
class Split:
    """How one loader on one rank chooses its samples."""

    dataset: Contents
    base: Contents  # under any Subset
    selection: int | None  # hash of the indices that a Subset or an inner sampler picks
    replicas: int  # of its DistributedSampler; 0 without one
    seed: int | None  # of that sampler, if it shuffles
    with_replacement: bool
    reads_all: bool  # of the base dataset, in every epoch
