"""Temporary replacements of attributes on live objects, all undone together when a run ends."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

_ABSENT = object()


class _Wrapper:
    """Stands in for a method on one instance.

    A pickle or deep copy of that instance gets its plain method back, so neither holds anything of ours.
    """

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self._owner, self._name, self._around = owner, name, around
        self.__wrapped__ = getattr(owner, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """A learning-rate scheduler reads attributes of the ``step`` that it finds on an optimizer."""
        if name not in ("__func__", "_wrapped_by_lr_sched"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        # Evaluated before the copy's own attributes are set, so it finds the method of the class.
        return getattr, (self._owner, self._name)


class Patches(ExitStack):
    """An exit stack that also undoes attribute changes, last first."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an instance attribute, bypassing the owner's ``__setattr__``."""
        attributes = vars(owner)
        before = attributes.get(name, _ABSENT)
        attributes[name] = value

        def undo() -> None:
            if attributes.get(name) is not value:
                return  # someone else's later change stays
            if before is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = before

        self.callback(undo)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Route calls of ``owner.name(...)`` through ``around(original, ...)``."""
        self.set(owner, name, _Wrapper(owner, name, around))
