"""``nanwatch fit``: train a model from config files, with the pack on."""

from lightning_nanwatch.cli.launch import launch


def run(arguments: list[str]) -> int:
    return launch("fit", arguments)
