"""Saving a failed step as a replay bundle."""

import shlex
import sys
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from lightning_nanwatch.records.bundle import FILE_NAME
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.replay.packing import pack
from lightning_nanwatch.replay.replayer import Case
from lightning_nanwatch.replay.step_function import StepFunction
from lightning_nanwatch.utils.files import replacing, shown, unused

MAX_BUNDLE_BYTES = 1 << 30


def write_bundle(
    function: StepFunction, case: Case, incident: Incident, rank: int, folder: Path, base: Container[str] | None
) -> Incident:
    """Write a bundle under ``folder``, and return the incident with the command that replays it."""
    if (bundle := pack(function, case, incident, rank, MAX_BUNDLE_BYTES, base)) is None:
        return incident.with_details(Replay="no bundle: it would exceed 1 GiB")
    folder = unused(folder / f"step_{incident.step}")
    with replacing(folder / FILE_NAME) as scratch:
        bundle.write(scratch)
    command = f"replay_bundle({shown(folder)!r}, model)"
    if not hasattr(function.model, "training_step"):
        command = f"replay_bundle({shown(folder)!r}, model, compute_loss=compute_loss)"
    elif name := _import_name(type(function.model)):
        command = shlex.join(["nanwatch", "replay", shown(folder), "--model", name])
    return replace(incident, bundle=folder.name).with_details(Replay=command)


def _import_name(kind: type) -> str | None:
    """The name by which ``nanwatch replay --model`` finds this class, or None if a notebook defined it."""
    if kind.__module__ in ("__main__", "__mp_main__"):
        file = getattr(sys.modules[kind.__module__], "__file__", None)
        return file and f"{file}:{kind.__name__}"
    return f"{kind.__module__}.{kind.__name__}"
