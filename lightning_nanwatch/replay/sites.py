"""Finds where in the user's model an op runs, from the Python stack. A module's hooks count as that module."""

import sys
from dataclasses import dataclass
from traceback import walk_tb
from types import CodeType

from torch import nn
from torch.utils.hooks import BackwardHook

from lightning_nanwatch.compat.modules import TORCHS_CALL
from lightning_nanwatch.records.user_code import code_at, short, user_line

_CALL = TORCHS_CALL.__code__
_HOOKS = BackwardHook.__init__.__code__.co_filename


@dataclass(frozen=True)
class Site:
    module: str | None = None
    file: str | None = None
    line: int = 0
    in_model: bool = False  # Whether the op is in a module's forward pass, and not in the loss.

    @property
    def source(self) -> str | None:
        return short(self.file, self.line) if self.file else None

    @property
    def code(self) -> str:
        return code_at(self.file, self.line) if self.file else ""


class Sites:
    """Reads the stack up to ``entry``, the function that starts the rerun. Outer frames belong to the failed run."""

    def __init__(self, module: nn.Module, entry: CodeType) -> None:
        self._names = {id(layer): name for name, layer in module.named_modules()}
        self._entry = entry

    def here(self) -> Site:
        stack = []
        layers = []
        frame = sys._getframe(1)
        while frame.f_back is not None and frame.f_code is not self._entry:
            code = frame.f_code
            stack.append((code.co_filename, frame.f_lineno))
            if (code is _CALL or code.co_name == "forward") and id(layer := frame.f_locals.get("self")) in self._names:
                layers.append(layer)
            elif code.co_filename == _HOOKS and isinstance(hook := frame.f_locals.get("self"), BackwardHook):
                layers += [hook.module] * (id(hook.module) in self._names)
            frame = frame.f_back
        name = self._names[id(layers[0])] if layers else ""
        in_loss = any(word in type(layer).__name__ for layer in layers[:1] for word in ("Loss", "Criterion"))
        file, line = user_line(stack) or (None, 0)
        return Site(name or None, file, line, in_model=bool(layers) and not in_loss)


def raised_at(error: BaseException) -> Site:
    """The user's line at which an exception was raised."""
    frames = list(walk_tb(error.__traceback__))[::-1]
    file, line = user_line((frame.f_code.co_filename, line) for frame, line in frames) or (None, 0)
    return Site(None, file, line)
