"""Announces that the user's code is about to save tensors, with ``torch.save`` or with safetensors."""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch.serialization

from lightning_nanwatch.compat.tensors import CHECK_SAVED_FILE
from lightning_nanwatch.utils.patches import Patches


def before_saving(patches: Patches, announce: Callable[[], None]) -> None:
    """Call ``announce`` before the file is opened, if it is this thread of this process that saves."""
    own = os.getpid(), threading.get_ident()

    def save(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (os.getpid(), threading.get_ident()) == own:
            announce()
        return original(*args, **kwargs)

    patches.wrap(torch.serialization, CHECK_SAVED_FILE, save)
    if (safetensors := sys.modules.get("safetensors.torch")) is not None:
        patches.wrap(safetensors, "serialize_file", save)
