"""Tell misuse, which gets a short message, from a fault in the user's code, which keeps its traceback."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_tb

_NOT_THE_USERS = sys.stdlib_module_names | {
    "_frozen_importlib",
    "_frozen_importlib_external",
    "fsspec",
    "jsonargparse",
    "lightning",
    "lightning_nanwatch",
    "lightning_utilities",
    "torch",
    "yaml",
}
_UNION_BOILERPLATE = re.compile(
    r"Does not validate against|Subtypes:|Errors:$|Given value type:|Given value: (Namespace|NestedArg)\("
    r"|Expected a <class 'NoneType'>|Expected a path but"
)
_MAX_LINES = 10
_MAX_WIDTH = 400


class UsageError(Exception):
    """The command cannot do what was asked. Its text is all that the user sees, and the exit status is 2."""


@contextmanager
def as_misuse(*kinds: type[Exception]) -> Iterator[None]:
    """Turn these kinds of exception into ``UsageError``, unless the user's code had a part in them.

    jsonargparse wraps whatever an import or a constructor throws, so the user's own exception is unwrapped.
    """
    try:
        yield
    except kinds as error:
        own = next((link for link in _chain(error) if _passed_through_user_code(link)), None)
        if own is error:
            raise
        if own is None:
            raise UsageError(_shorten(str(error))) from error
    else:
        return
    raise own


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _passed_through_user_code(error: BaseException) -> bool:
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in walk_tb(error.__traceback__)}
    return not packages <= _NOT_THE_USERS


def _shorten(message: str) -> str:
    """Shorten jsonargparse's list of every type that it tried to the distinct causes."""
    message = re.sub(r'Parser key "(.+?)"', r"\1", message)
    message = re.sub(r"<class '(.+?)(?<!NoneType)'>", r"\1", message)
    stripped = dict.fromkeys(line.strip().removeprefix("- ") for line in message.splitlines())
    lines = [line for line in stripped if line and not _UNION_BOILERPLATE.match(line)] or [message]
    lines = [line if len(line) <= _MAX_WIDTH else f"{line[:_MAX_WIDTH]} ..." for line in lines]
    return "\n  ".join(lines if len(lines) <= _MAX_LINES else [*lines[:_MAX_LINES], "..."])
