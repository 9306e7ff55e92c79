"""``python -m lightning_nanwatch`` is the ``nanwatch`` command."""

import sys

from lightning_nanwatch.cli import main

if __name__ == "__main__":
    sys.exit(main())
