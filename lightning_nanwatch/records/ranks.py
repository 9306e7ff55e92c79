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
    fetches: int = 0  # times that the loop has gone for another batch, since this run began
    ending: bool = False  # no batch follows in this pass
    beat: int = 0
    idle: float = 0.0  # seconds since the last move

    def enter(self, phase: str) -> None:
        self.phase = phase
        self.moves += 1

    @property
    def finished(self) -> bool:
        return self.phase == "finished"

    def begin_pass(self, step: int, epoch: int) -> None:
        self.batches, self.ending, self.batch_idx = 0, False, None
        self.passes += 1
        self.step, self.epoch = step, epoch
        self.enter("start of epoch")


@dataclass(frozen=True)
class Standstill:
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
