"""``nanwatch validate``: run a model's validation loop from config files, with the pack on."""

from lightning_nanwatch.cli.launch import launch


def run(arguments: list[str]) -> int:
    return launch("validate", arguments)
