"""Names for the user's own code, for messages."""

import sys
from typing import Any


def overrides(owner: Any, hook: str) -> bool:
    """Whether this method is the user's, and not Lightning's."""
    home = getattr(getattr(owner, hook), "__module__", None) or "lightning."
    return not home.startswith(("lightning.", "pytorch_lightning."))


def gradient_hooks(trainer: Any) -> list[str]:
    """The user's hooks that can change gradients between the backward pass and the optimizer."""
    owners, hooks = (trainer.lightning_module, *trainer.callbacks), ("on_after_backward", "on_before_optimizer_step")
    places = [*((owner, hook) for owner in owners for hook in hooks), (owners[0], "configure_gradient_clipping")]
    places += [(owners[0], "backward"), (trainer.precision_plugin, "backward")]
    return [f"{type(owner).__name__}.{hook}" for owner, hook in places if overrides(owner, hook)]


def steps_in_own_way(trainer: Any) -> bool:
    """Whether the user's code chooses when an optimizer steps, so that the ranks may do it at different times."""
    owners = (trainer.lightning_module, trainer.precision_plugin, trainer.strategy)
    return not owners[0].automatic_optimization or any(overrides(owner, "optimizer_step") for owner in owners)


def import_name(kind: type) -> str | None:
    """How ``nanwatch replay --model`` finds this class; None for one that was defined in a notebook."""
    if kind.__module__ in ("__main__", "__mp_main__"):
        file = getattr(sys.modules[kind.__module__], "__file__", None)
        return file and f"{file}:{kind.__name__}"
    return f"{kind.__module__}.{kind.__name__}"
