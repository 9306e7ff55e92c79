"""The ``nanwatch`` command. Importing this imports neither torch nor Lightning."""

from lightning_nanwatch.cli.dispatch import main

__all__ = ["main"]
