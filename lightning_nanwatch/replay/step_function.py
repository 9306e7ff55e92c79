"""What a rerun needs from the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanwatch.utils.patches import Patches

#: If the hyperparameters are one config of Hydra's, it is given under this name, and is the model's first argument.
WHOLE_CONFIG = ""


class StepFunction(ABC):
    """The capability to rerun the user's code for one batch, with the model and the optimizers that it uses."""

    model: nn.Module
    loss_suffices = False  # What it gives as its loss fails the step if it is not finite, whatever the gradients are.

    @abstractmethod
    def all_optimizers(self) -> list[Optimizer]: ...

    @abstractmethod
    def trainable(self) -> dict[str, bool]:
        """Whether each parameter takes gradients when a step begins."""

    @abstractmethod
    def is_compiled(self) -> bool: ...

    @abstractmethod
    def isolate(self, on_backward: Callable[[Tensor], None], undo: Patches) -> None:
        """Turn off the loop's side effects, such as logging, schedulers and checkpoints, until ``undo`` is closed.

        The model already holds copies of its state. Each loss must go to ``on_backward`` after its backward pass.
        """

    @abstractmethod
    def run(self, batch: Any, arguments: tuple[Any, ...], on_backward: Callable[[Tensor], None], float32: bool) -> None:
        """Run the forward and backward passes. With ``float32``, autocast stays off."""

    def describe(self) -> tuple[str, dict[str, Any], dict[str, float]]:
        """The precision, the model's hyperparameters and the loop's lengths, for a replay bundle."""
        return "32-true", {}, {}

    def saved_config(self) -> str | None:
        """The config file from which ``nanwatch fit`` would build the model again."""
        return None
