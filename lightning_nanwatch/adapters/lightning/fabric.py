"""Looks through the wrappers that Fabric puts around a model and an optimizer."""

import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightning_nanwatch.adapters.lightning.support import support_under
from lightning_nanwatch.adapters.pytorch.setup import Setup
from lightning_nanwatch.compat.dynamo import uncompiled


def fabric_setup(model: Any, optimizer: Any, loggers: Sequence[Any]) -> Setup | None:
    """Return None unless Fabric has set up this model."""
    wrapper: Any = uncompiled(model)
    if "_forward_module" not in dict(wrapper.named_children()):
        return None
    strategy = wrapper._strategy
    wrapped = uncompiled(wrapper._forward_module)
    if "DeepSpeed" in type(strategy).__name__:
        raise ValueError("`guard` does not work under DeepSpeed. Use a Trainer with NanWatch() there.")
    wrappers: Any = sys.modules[type(wrapper).__module__]

    def backward(loss: Tensor) -> None:
        """Do what ``fabric.backward`` does. The model does not know its ``Fabric``."""
        wrappers._in_fabric_backward = True
        try:
            strategy.backward(loss, wrapped)
        finally:
            wrappers._in_fabric_backward = False

    scaler = getattr(strategy.precision, "scaler", None)
    precision = str(strategy.precision.precision)
    scaler = scaler if scaler is not None and scaler.is_enabled() else None
    own = vars(optimizer).get("_optimizer", optimizer)
    return Setup(model, wrapped, own, scaler, backward, precision, support_under(strategy), loggers, strategy)
