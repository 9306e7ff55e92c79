"""Finds where a script that spawns its own ranks keeps their number, so that one rank can be told that it is alone.

Each argument or global that has this value is set to 1 in turn, until ``init_process_group`` is asked for one rank.
"""

from collections.abc import Callable, Iterator, MutableMapping
from types import ModuleType
from typing import Any

Place = tuple[Any, Any]  # This is a list or a mapping, and a key.


class _WrongPlace(BaseException):
    """Unwinds the script's function, which has not come far."""


class StatedSize:
    def __init__(self) -> None:
        self._is_trying = False

    def run(self, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any], size: int | None) -> Any:
        """Call the function. ``size`` is the number to look for, if any."""
        own = getattr(function, "func", function)
        homes = [args, kwargs, getattr(function, "keywords", {}), getattr(own, "__globals__", {})]
        places = [place for home in homes for place in _places(home, size, depth=2)] if size else []
        for holder, key in places:
            holder[key] = 1
            self._is_trying = True
            try:
                return function(*args, **kwargs)
            except _WrongPlace:
                holder[key] = size
            except Exception:
                if not self._is_trying:
                    raise
                holder[key] = size
        self._is_trying = False
        return function(*args, **kwargs)

    def note_size(self, size: int) -> None:
        """The script asks for a process group of this size."""
        if self._is_trying and size != 1:
            raise _WrongPlace
        self._is_trying = False


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(getattr(function, "func", function), "__qualname__", type(function).__name__))


def _places(holder: Any, size: int | None, depth: int) -> Iterator[Place]:
    for key, value in list(enumerate(holder) if isinstance(holder, list) else holder.items()):
        if type(value) is int and value == size:
            yield holder, key
        elif depth > 1 and not callable(value) and not isinstance(value, ModuleType) and key != "__builtins__":
            inner = value if isinstance(value, MutableMapping) else getattr(value, "__dict__", {})
            yield from _places(inner, size, depth - 1)
