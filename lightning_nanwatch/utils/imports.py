"""Acts on a library as soon as the program has imported it. Importing it ahead would slow every Python."""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Finder:
    """It finds what the other finders do. A program may look a module up several times before it imports it."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], None]]] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        others = [each for each in sys.meta_path if each is not self and hasattr(each, "find_spec")]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is not None and spec.loader is not None:
            vars(spec.loader)["exec_module"] = partial(self._load, name, spec.loader)
        return spec

    def _load(self, name: str, loader: Any, module: ModuleType) -> None:
        del loader.exec_module
        loader.exec_module(module)
        actions = self.waiting.pop(name, [])
        if not self.waiting and self in sys.meta_path:
            sys.meta_path.remove(self)
        for action in actions:
            action(module)


_FINDER = _Finder()


def expect(*names: str) -> None:
    """Note when these modules are complete, for a later ``when_imported`` that may come in the middle of one."""
    _FINDER.waiting |= {name: [] for name in names if name not in sys.modules and name not in _FINDER.waiting}
    if _FINDER.waiting and _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def when_imported(name: str, action: Callable[[Any], None]) -> None:
    expect(name)
    if name in _FINDER.waiting:
        _FINDER.waiting[name].append(action)
    else:
        action(sys.modules[name])


def intercept(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Route a function or method through ``around(original, ...)`` for the rest of the process's life."""
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs)))


def arguments_of(function: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The arguments of a call, all by name. The function must take no ``*args``."""
    return dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs
