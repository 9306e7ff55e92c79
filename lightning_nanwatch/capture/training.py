"""What the code in this folder must know about a training loop. ``engine.loop.Loop`` adds what the checks need."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer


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

    automatic: bool  # The loop runs the backward pass on the loss that the user's step returns.
    user_steps: bool  # The user's code chooses when to step, so the ranks may do it at different times.
    has_optimizer: bool
    gradient_hooks: list[str]  # These hooks of the user's can change gradients after the backward pass.
    clips_first: bool  # Clipping may repair the gradients, so the update is judged after it.
    scaler: GradScaler | None
    loss_scale: Callable[[], Tensor | float | None]  # It is None unless something skips the steps that overflow.
    has_new_hooks: Callable[[], bool] = lambda: False  # Hooks may have been added since `gradient_hooks` was listed.


class Data(Protocol):
    """The loop's data. A batch that comes from several loaders has a path, such as ``"['a']"``, for each one's part."""

    @property
    def loaders(self) -> dict[str, Any]:
        """Each training loader, by its path."""

    @property
    def batches_per_epoch(self) -> float:
        """The number of batches in an epoch, which is infinite if it is not known."""

    @property
    def batches_per_step(self) -> int: ...

    @property
    def may_reorder(self) -> bool:
        """Whether the user's code handles a batch between the loader and the step."""

    def drawn(self) -> dict[str, list[int]]:
        """The dataset indices of the batch that was just fetched, for each loader where they are certain."""

    def drawn_in_evaluation(self, dataloader_idx: int) -> tuple[Any, list[int]]:
        """This loader of the evaluation, and the indices of its latest batch if they are certain."""

    def evaluation_loaders(self) -> list[tuple[Any, float]]:
        """Each loader of the evaluation, with the number of its batches that are used."""

    def worker_seed(self, loader: object) -> int | None:
        """The seed from which this loader's workers began, if it has workers and that is known."""

    def reordered_sampler(self, loader: object) -> str | None:
        """The name of the user's own sampler, if the loop has shuffled or replaced it to shard this loader."""

    def inner_indices(self, sampler: object) -> list[Any] | None:
        """What the user's own sampler yielded, if the loop has wrapped it in this one to shard it."""


class Training(Protocol):
    model: nn.Module
    wrapped_model: nn.Module  # This is DDP's wrapper, if there is one.
    device: torch.device
    support: Support
    style: StepStyle
    data: Data

    @property
    def global_step(self) -> int: ...

    @property
    def optimizers(self) -> list[Optimizer]:
        """The optimizers that the loop itself steps."""

    def all_optimizers(self) -> list[Optimizer]:
        """The loop's optimizers, and those that the user's code or a wrapping optimizer holds."""

    def unwrap(self, optimizer: Optimizer) -> Optimizer:
        """The optimizer itself, if this one is the loop's proxy for it."""

    def batch_place(self) -> tuple[int, bool]:
        """The index of the current batch in its epoch, and whether it is the last."""

    def is_accumulating(self) -> bool:
        """Whether no update follows the current batch."""
