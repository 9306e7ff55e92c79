"""Pick a command, run it, and turn its end into an exit status.

To add a command, add a line to ``COMMANDS`` and a module of that name in ``commands/``. The module has a
``run(arguments: list[str]) -> int``, and raises ``UsageError`` on misuse.
"""

import sys
from collections.abc import Sequence
from difflib import get_close_matches
from importlib import import_module

from lightning_nanwatch import __version__
from lightning_nanwatch.cli.errors import UsageError

COMMANDS = {
    "run": "watch any PyTorch script with no edit: `run -- python train.py`",
    "fit": "train a model from config files, with NanWatch on",
    "validate": "run a model's validation loop, with NanWatch on",
    "test": "run a model's test loop, with NanWatch on",
    "replay": "run a failed step again, from its replay bundle",
    "parity": "find why several devices train worse than one: `parity -- python train.py`",
    "doctor": "test this machine's devices and links on known values",
    "demo": "train on 2 ranks with a fault to catch; `demo NAME` replays a reported case",
    "status": "show whether a run is going, how it ended, and where each rank is",
    "report": "print a run's incidents, or write them and its curves to one HTML page",
}
_TRAINER_METHODS = ("fit", "validate", "test")  # These need no module.


def main(argv: Sequence[str] | None = None) -> int:
    """Run ``nanwatch`` and return its exit status: 0 for success, 1 for a stopped run, 2 for misuse."""
    name, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
    if name in ("-h", "--help"):
        print(_usage())
        return 0
    if name == "--version":
        print(f"nanwatch {__version__}")
        return 0
    if name not in COMMANDS:
        print(_unknown(name) if name else _usage(), file=sys.stderr)
        return 2
    try:
        if name in _TRAINER_METHODS:
            return import_module("lightning_nanwatch.cli.launch").launch(name, arguments)
        return import_module(f"lightning_nanwatch.cli.commands.{name}").run(arguments)
    except UsageError as error:
        print(f"nanwatch {name}: {error}", file=sys.stderr)
        return 2


def _usage() -> str:
    commands = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: nanwatch [--version] COMMAND [options]\n\n"
        f"commands:\n{commands}\n\n"
        "`nanwatch COMMAND --help` lists a command's options."
    )


def _unknown(name: str) -> str:
    guess = "".join(f" Did you mean {match!r}?" for match in get_close_matches(name, COMMANDS, n=1))
    return f"nanwatch: {name!r} is not a command.{guess} The commands are {', '.join(COMMANDS)}."
