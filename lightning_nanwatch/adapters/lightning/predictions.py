"""Whether anything takes care of the predictions that each rank makes."""

import inspect
import re
from collections.abc import Sized
from traceback import walk_stack
from types import CodeType
from typing import Any

from lightning.pytorch import Trainer
from torch.utils._pytree import tree_leaves

from lightning_nanwatch.adapters.lightning.step_function import callbacks_of
from lightning_nanwatch.adapters.lightning.step_style import overrides
from lightning_nanwatch.records.user_code import OWN, distance

_HOOKS = ("predict_step", "on_predict_batch_end", "on_predict_epoch_end", "on_predict_end")
_KEEPS = re.compile(r"all_gather|gather_object|save|write|dump|^open$|^to_(csv|parquet|json|pickle)$")


def unkept_predictions(trainer: Trainer) -> int | None:
    """Implements ``Loop.unkept_predictions``. It is called while ``trainer.predict`` is still on the stack."""
    loop, owners = trainer.predict_loop, [trainer.lightning_module, *callbacks_of(trainer)]
    if not loop.return_predictions or not any(each is not None for each in tree_leaves(loop.predictions)):
        return None
    hooks = [
        getattr(owner, hook) for owner in owners for hook in _HOOKS if hasattr(owner, hook) and overrides(owner, hook)
    ]
    names = [name for hook in hooks for name in getattr(getattr(hook, "__code__", None), "co_names", ())]
    has_writer = any(hasattr(owner, "write_on_epoch_end") for owner in owners) or any(map(_KEEPS.search, names))
    # A gather that comes after `predict` has returned shows only in the code of its caller.
    caller = next((each for each, _ in walk_stack(None) if distance(each.f_code.co_filename) == OWN), None)
    if has_writer or (caller is not None and _gathers(caller.f_code, caller.f_globals)):
        return None
    datasets = [getattr(each, "dataset", None) for each in loop._combined_loader.flattened]  # type: ignore[union-attr]
    return sum(len(each) for each in datasets if isinstance(each, Sized)) or None


def _gathers(code: CodeType, names: dict[str, Any]) -> bool:
    """Whether this code, or a function that it names, gathers from the other ranks."""
    helpers = [each.__code__ for name in code.co_names if inspect.isfunction(each := names.get(name))]
    return any(re.search("all_gather|gather_object", name) for each in (code, *helpers) for name in each.co_names)
