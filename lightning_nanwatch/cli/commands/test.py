"""``nanwatch test``: run a model's test loop from config files, with the pack on."""

from lightning_nanwatch.cli.launch import launch


def run(arguments: list[str]) -> int:
    return launch("test", arguments)
