"""Dispatch modes, and the schemas of the ops that they see."""

from functools import cache
from typing import Any

import torch
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode


def outside_modes() -> Any:
    """A context in which ops pass through no dispatch mode."""
    return _python_dispatch._disable_current_modes()


def outside_function_modes() -> Any:
    """A context in which calls pass through no ``TorchFunctionMode``."""
    return torch._C.DisableTorchFunction()


def named_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that this call was given, by name."""
    return dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs


def default_arguments(op: Any) -> dict[str, Any]:
    """Every argument of the op with its default, or with None if it has none."""
    return {each.name: each.default_value for each in op._schema.arguments}


@cache
def written_arguments(op: Any) -> list[str]:
    """The names of the arguments that the op changes in place."""
    return [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
