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
    return [f"{type(owner).__name__}.{hook}" for owner in owners for hook in hooks if overrides(owner, hook)]


def import_name(kind: type) -> str | None:
    """How ``nanwatch replay --model`` finds this class; None for one that was defined in a notebook."""
    if kind.__module__ in ("__main__", "__mp_main__"):
        file = getattr(sys.modules[kind.__module__], "__file__", None)
        return file and f"{file}:{kind.__name__}"
    return f"{kind.__module__}.{kind.__name__}"
