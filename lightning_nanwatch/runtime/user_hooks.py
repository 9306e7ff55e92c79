"""Names for the user's own code, for messages."""

import sys
from typing import Any


def gradient_hooks(trainer: Any) -> list[str]:
    """The user's hooks that can change gradients between the backward pass and the optimizer."""
    found = []
    for owner in (trainer.lightning_module, *trainer.callbacks):
        for hook in ("on_after_backward", "on_before_optimizer_step"):
            home = getattr(getattr(owner, hook), "__module__", None)
            if home and not home.startswith(("lightning.", "pytorch_lightning.")):
                found.append(f"{type(owner).__name__}.{hook}")
    return found


def import_name(kind: type) -> str | None:
    """How ``nanwatch replay --model`` finds this class; None for one that was defined in a notebook."""
    if kind.__module__ in ("__main__", "__mp_main__"):
        file = getattr(sys.modules[kind.__module__], "__file__", None)
        return file and f"{file}:{kind.__name__}"
    return f"{kind.__module__}.{kind.__name__}"
