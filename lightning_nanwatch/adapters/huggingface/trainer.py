"""Takes the step and the epoch from the Trainer of transformers, so that a resumed run goes on with its numbers."""

import sys
from collections.abc import Callable
from typing import Any

from lightning_nanwatch.utils.patches import Patches


def follow_trainer(on_step: Callable[[int, int], None], on_end: Callable[[], None], patches: Patches) -> bool:
    """``on_step`` gets the step and the epoch that are about to be trained. Return whether the library is in use."""
    handler = getattr(sys.modules.get("transformers.trainer_callback"), "CallbackHandler", None)
    if handler is None:
        return False

    def step_begin(original: Callable[..., Any], own: Any, args: Any, state: Any, *others: Any, **kwargs: Any) -> Any:
        on_step(state.global_step, int(state.epoch or 0))
        return original(own, args, state, *others, **kwargs)

    def train_end(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        on_end()
        return original(*args, **kwargs)

    patches.wrap_on_class(handler, "on_step_begin", step_begin)
    patches.wrap_on_class(handler, "on_train_end", train_end)
    return True
