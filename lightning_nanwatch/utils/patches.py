"""Temporary replacements of attributes on live objects, all undone together when a run ends."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

_ABSENT = object()


class _Wrapper:
    """Replaces a method on one instance. A pickle or deep copy of the instance gets the original method back."""

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self._owner, self._name, self._around = owner, name, around
        self.__wrapped__ = getattr(owner, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Forward the attributes that a learning-rate scheduler reads from an optimizer's ``step``."""
        if name not in ("__func__", "_wrapped_by_lr_sched"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[object, ...]:
        # This is evaluated before the copy's own attributes are set, so it finds the method of the class.
        return getattr, (self._owner, self._name)


class Patches(ExitStack):
    """An exit stack that also undoes changes to attributes, in reverse order."""

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an instance attribute, bypassing the owner's ``__setattr__``."""
        attributes = vars(owner)
        before = attributes.get(name, _ABSENT)
        attributes[name] = value

        def undo() -> None:
            if attributes.get(name) is not value:
                return  # Other code has changed the attribute since, and that change is kept.
            if before is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = before

        self.callback(undo)

    def set_on_class(self, owner: type, name: str, value: object) -> None:
        self.callback(setattr, owner, name, vars(owner)[name])
        setattr(owner, name, value)

    def wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """Route calls of ``owner.name(...)`` through ``around(original, ...)``."""
        self.set(owner, name, _Wrapper(owner, name, around))
