"""Keeps ``torch.compile`` out of the pack's code, and leaves it on for the code that the pack wraps.

A compiled step calls our wrappers and hooks. Dynamo would compile those too, which adds graphs and can fail.
``torch.compiler.disable`` alone is no cure for a wrapper, since the user's code inside would then run uncompiled.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lightning_nanwatch.compat.dynamo import set_eval_frame


@torch.compiler.disable(recursive=False)
def _call_with(compiler: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before = set_eval_frame(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        set_eval_frame(before)


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Do as ``torch.compiler.disable`` does, cheaply enough for a hook that is made anew at each step."""
    return partial(_call_with, None, function)


@torch.compiler.disable(recursive=False)
def call_around(around: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call ``around(original, ...)`` with the compiler off, and let ``original`` have it as it was."""
    compiler = set_eval_frame(None)
    if compiler is None:
        return around(original, *args, **kwargs)
    try:
        return around(partial(_call_with, compiler, original), *args, **kwargs)
    finally:
        set_eval_frame(compiler)
