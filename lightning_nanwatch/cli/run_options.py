"""Reads the options that come before a user's own command."""

import os
from difflib import get_close_matches
from typing import Any

import yaml

from lightning_nanwatch.attach.request import FUNCTIONS
from lightning_nanwatch.cli.errors import UsageError
from lightning_nanwatch.records.options import NAMES, Options

_PREFIX = "--nanwatch."
_NAMES = sorted(NAMES - {"min_batch_size", "max_rank_runs", "every_n_steps"})  # These three are not NanWatch's.
_LISTS = ("track", "silence", "fatal")
_TEXTS = ("dirpath", "on_nonfinite", "on_spike", *FUNCTIONS)
EPILOG = """OPTION is any option of NanWatch, such as:
  --nanwatch.on_nonfinite=skip     leave a bad step out on all ranks. The default is raise
  --nanwatch.hang_timeout=600      end a job that has been stuck for so many seconds
  --nanwatch.dirpath=logs          where incidents and curves go. The default is a new folder under nanwatch/
  --nanwatch.silence=shared_rng,straggler"""


def split_command(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The arguments that are ours, and the command. Without ``--``, that begins at the first word that is no option's.

    >>> split_command(["--nanwatch.on_spike", "skip", "python", "train.py", "--", "-h"])
    (['--nanwatch.on_spike', 'skip'], ['python', 'train.py', '--', '-h'])
    """
    at = 0
    while at < len(arguments) and arguments[at].startswith("-") and arguments[at] != "--":
        takes_next = arguments[at].startswith(_PREFIX) and "=" not in arguments[at]
        at += 1 + (takes_next and arguments[at + 1 : at + 2] != ["--"])
    return arguments[:at], arguments[at + (arguments[at : at + 1] == ["--"]) :]


def read_options(arguments: list[str]) -> dict[str, Any]:
    """Return them in a form that JSON can hold, which gives a function by its import path.

    >>> read_options(["--nanwatch.hang_timeout=1e2", "--nanwatch.silence", "hang,straggler"])
    {'hang_timeout': 100.0, 'silence': ['hang', 'straggler']}
    """
    options = {}
    words = iter(arguments)
    for word in words:
        flag, has_value, text = word.partition("=")
        name = flag.removeprefix(_PREFIX).replace("-", "_")
        if not flag.startswith(_PREFIX) or name not in _NAMES:
            guess = "".join(f" Did you mean {_PREFIX}{each}?" for each in get_close_matches(name.strip("_"), _NAMES, 1))
            raise UsageError(f"{flag!r} is not an option.{guess}")
        if not (text := text if has_value else next(words, "")):
            raise UsageError(f"{flag} needs a value.")
        options[name] = _value(name, text)
    try:
        Options(**{name: value for name, value in options.items() if name not in FUNCTIONS})
    except ValueError as error:
        raise UsageError(str(error)) from error
    if options.get("dirpath"):  # The script may change its working directory.
        options["dirpath"] = os.path.abspath(os.path.expanduser(options["dirpath"]))
    return options


def _value(name: str, text: str) -> Any:
    if text in ("None", "null"):
        return [] if name in _LISTS else None
    if name in _TEXTS:
        return text
    if name in _LISTS:
        return [each for part in text.strip("[]").split(",") if (each := part.strip(" '\""))]
    for read in (int, float, yaml.safe_load):
        try:
            return read(text)
        except (ValueError, yaml.YAMLError):
            continue
    return text
