"""Lightning calls this for every ``Trainer``, through an entry point. Without ``NANWATCH`` it imports nothing more."""

import os


def callbacks() -> list[object]:
    value = os.environ.get("NANWATCH", "").strip()
    if value.lower() in ("", "0", "false", "no", "off"):
        return []
    from lightning_nanwatch.callbacks.environment import from_environment

    return [*from_environment(value)]
