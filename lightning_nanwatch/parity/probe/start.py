"""The first thing that a Python process of the command does. It imports no torch."""

import gc
import os
import sys
from contextlib import suppress

from lightning_nanwatch.parity.probe import launchers
from lightning_nanwatch.parity.probe.order import Order
from lightning_nanwatch.parity.sandbox import landlock, trackers
from lightning_nanwatch.parity.sandbox.shadow_files import ShadowFiles
from lightning_nanwatch.utils.imports import expect, when_imported

# The probe follows these, and a script may import torch by way of any of them.
_LIBRARIES = (
    *("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"),
    *("accelerate", "transformers.trainer", "tensorboardX"),
)


def follow(order: Order) -> None:
    """Python would go on after an exception here, and the script would then train for real."""
    try:
        gc.set_threshold(100_000, 50, 50)  # Collecting garbage takes a third of the time that the imports take.
        _confine(order)
        order.note("python")
        launchers.follow(order)
        expect(*_LIBRARIES)
        when_imported("torch", lambda _: _set_probe(order))
    except Exception as error:
        sys.stderr.write(f"nanwatch parity cannot take hold of this process ({type(error).__name__}: {error}).\n")
        os._exit(2)


def _confine(order: Order) -> None:
    if order.uses_landlock:
        with suppress(PermissionError):
            order.canary.write_text("")  # This process is a daemon's child, as under srun.
            landlock.submit_to(landlock.make_rules(order.folder, not order.allowed_hosts))
    ShadowFiles(order.folder)
    trackers.keep_offline()
    trackers.refuse_connections(order.allowed_hosts, order.port, lambda place: order.note("refused", place))


def _set_probe(order: Order) -> None:
    from lightning_nanwatch.parity.probe.hooks import install

    install(order)
