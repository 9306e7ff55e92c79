"""Lightning calls this for every ``Trainer``, through an entry point. It imports nothing more unless it is asked to."""

import os


def callbacks() -> list[object]:
    if os.environ.get("NANWATCH_RUN"):
        from lightning_nanwatch.attach.request import Request
        from lightning_nanwatch.callbacks.environment import with_options

        request = Request.received()
        return [*with_options({} if request is None else request.arguments())]
    value = os.environ.get("NANWATCH", "").strip()
    if value.lower() in ("", "0", "false", "no", "off"):
        return []
    from lightning_nanwatch.callbacks.environment import from_environment

    return [*from_environment(value)]
