"""What the pack must know about a training loop. ``engine/capabilities.py`` has what else it may offer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_nanwatch.capture.optimizers import find_optimizers, ignored_by
from lightning_nanwatch.comm.rank_group import Placement
from lightning_nanwatch.records.folders import Folders

T = TypeVar("T")


@dataclass(frozen=True)
class Support:
    """What the pack can do under a strategy. ``reduced`` says in one line what is missing, if anything is."""

    reduced: str | None = None
    sharded: bool = False
    sees_gradients: bool = True  # The optimizer finds the reduced gradients in `.grad`.
    can_replay: bool = True
    can_undo: bool = True  # A step can be dropped, and the model's state can be put back.


@dataclass(frozen=True)
class StepStyle:
    """How the loop takes an optimizer step."""

    automatic: bool = True  # The loop runs the backward pass on the loss that the user's step returns.
    user_steps: bool = False  # The user's code chooses when to step, so the ranks may do it at different times.
    #: The loop has no step function, and is seen only through torch's own calls. A micro-batch is then one backward
    #: pass with the calls of the model that led to it. Models and optimizers may come and go.
    is_observed: bool = False
    has_optimizer: bool = True
    gradient_hooks: Sequence[str] = ()  # These parts of the user's code can change gradients after the backward pass.
    hooks_in_backward: bool = False  # One of them runs before the loop's backward call returns.
    clips_first: bool = False  # Clipping may repair the gradients, so the update is judged after it.
    clips: Callable[[], bool] = lambda: True
    scaler: GradScaler | None = None
    loss_scale: Callable[[], Tensor | float | None] = lambda: None  # This is None unless overflows are left out.
    unwrap: Callable[[Optimizer], Optimizer] = lambda optimizer: optimizer  # This looks through the loop's proxy.


class BatchPlace(NamedTuple):
    """Where a training batch stands in its epoch."""

    batch_idx: int
    is_last: bool = False
    is_accumulated: bool = False  # It is known that no update follows this batch.
    cuts_window_short: bool = False  # An update follows only because the epoch ends, and not on every rank.


class Loop(ABC):
    """A training loop, for the length of one run.

    Args:
        capabilities: What else the loop offers. A check that requires another is left out.
    """

    stage = "fit"  # The others are "validate", "test" and "predict".
    first_epoch = 0
    guards_every_optimizer = False  # Otherwise only those that hold a parameter of the model are guarded.
    support = Support()
    style = StepStyle()

    def __init__(
        self,
        model: nn.Module,
        placement: Placement,
        folders: Folders,
        capabilities: Iterable[object] = (),
    ) -> None:
        self.model = model
        self.placement = placement
        self.device = placement.device
        self.folders = folders
        self.capabilities = list(capabilities)

    @property
    @abstractmethod
    def global_step(self) -> int: ...

    @property
    @abstractmethod
    def optimizers(self) -> list[Optimizer]:
        """The optimizers that the loop itself steps."""

    @property
    @abstractmethod
    def wrappers(self) -> list[DistributedDataParallel]:
        """DDP's wrappers around the model or its parts. That of the current step comes first."""

    @property
    def sharded_root(self) -> nn.Module:
        """The model, or the wrapper in which FSDP1 keeps the parameters that no inner unit has."""
        return self.model

    def unreplicated(self) -> Container[str] | None:
        """The names of the parameters and buffers that DDP was told to ignore, or None if it has wrapped nothing."""
        return ignored_by(self.wrappers[0]) if self.wrappers else None

    def series_of(self, index: int) -> tuple[int, int]:
        """The curve of the optimizer at this index, and a number that changes when another optimizer takes it over."""
        return index, 0

    def expects_update(self, optimizer: Optimizer | None = None) -> bool:
        """Whether this optimizer, or with None any, has yet to step on the gradients of an observed loop's step."""
        return False

    def spell_option(self, name: str, value: str) -> str:
        """An option as this loop's user would write it."""
        return f'{name}="{value}"'

    @property
    def has_parameters(self) -> bool:
        """This is False once a script has freed all of its models."""
        return next(self.model.parameters(), None) is not None

    def all_optimizers(self) -> list[Optimizer]:
        """The same, with those that a wrapping optimizer or the user's code holds."""
        return find_optimizers(self.optimizers, (), self.style.unwrap)

    def is_active(self) -> bool:
        """False while the loop takes trial steps, which are no part of the run."""
        return True

    def find(self, kind: Callable[..., T]) -> T | None:
        """The capability of this class, if the loop has one."""
        return next((each for each in self.capabilities if isinstance(each, kind)), None)  # type: ignore[arg-type,return-value]

    def get(self, kind: Callable[..., T]) -> T:
        """The same, for a capability that is known to be there."""
        found = self.find(kind)
        assert found is not None, f"the loop has no {kind}"
        return found


class Data(ABC):
    """The capability to say where a training batch came from.

    A batch that comes from several loaders has a path, such as ``"['a']"``, for each one's part.
    """

    #: ``loaders`` has all that the loop trains on. A script shows a loader only when it draws from it.
    shows_all_loaders = True
    #: Steps have drawn from several loaders in turn, so the one that this rank follows may not be that of the others.
    takes_turns = False

    @property
    @abstractmethod
    def loaders(self) -> dict[str, Any]:
        """Each training loader, by its path."""

    @property
    @abstractmethod
    def may_reorder(self) -> bool:
        """Whether the user's code handles a batch between the loader and the step."""

    @abstractmethod
    def drawn(self) -> dict[str, list[int]]:
        """The dataset indices of the batch that was just fetched, for each loader where they are certain."""


class Framework(ABC):
    """The loop handles SIGTERM itself."""

    @abstractmethod
    def got_sigterm(self, functions: Iterable[str] = ()) -> bool:
        """Whether the loop has had SIGTERM, or has its handler for it among these functions of the stack."""

    @abstractmethod
    def keep_sigterm_local(self) -> None:
        """The run has failed, so from now on the handler must not wait for the other ranks.

        A launcher sends the signal as soon as one of them has exited, while this rank may still be reporting.
        """


class LoggedValues(ABC):
    """The capability to show the values that the user's code logs."""

    @abstractmethod
    def listen(self, listener: Callable[[str, Any, int | None], None], in_training: bool) -> None:
        """Pass on the name, value and batch size of all that is logged in training, or in evaluation, unsynced."""
