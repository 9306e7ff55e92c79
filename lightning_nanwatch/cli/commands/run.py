"""``nanwatch run``: start a command with the pack in each of its Python processes. It imports no torch."""

import argparse

from lightning_nanwatch.attach.command import become
from lightning_nanwatch.cli.errors import UsageError
from lightning_nanwatch.cli.run_options import EPILOG, read_options, split_command


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="nanwatch run",
        usage="%(prog)s [-h] [--nanwatch.OPTION=VALUE ...] -- COMMAND",
        description="Run a training script as it is, and guard it. COMMAND may start it with python, torchrun,\n"
        "accelerate launch or srun. Its exit status and its signals are those of this command.",
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    own, command = split_command(arguments)
    options = read_options(parser.parse_known_args(own)[1])
    if not command:
        raise UsageError("there is no command. Put it after `--`, as in `nanwatch run -- python train.py`.")
    try:
        become(command, options)
    except OSError as error:
        hint = " Start a script with python, as in `nanwatch run -- python train.py`." * command[0].endswith(".py")
        raise UsageError(f"{command[0]!r} cannot be started: {error.strerror}.{hint}") from error
