"""Helpers for writing files without damaging or overwriting earlier ones, and for showing their paths."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning_nanwatch.utils.hydra_run import launch_folder


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces ``path`` only if the block succeeds, so a crash leaves the old file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        yield scratch
        if scratch.is_file():
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        remove(scratch)


def remove(path: Path) -> None:
    """Remove a file or a folder, if it is there."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def unused(path: Path) -> Path:
    """Return ``path``, with a number added to its name if something is already there."""
    candidate = path
    number = 1
    while candidate.exists():
        number += 1
        candidate = path.with_stem(f"{path.stem}_{number}")
    return candidate


def shown(path: Path) -> str:
    """A path that works both in the running program and in the folder where it was started."""
    folder = Path.cwd()
    path = path.absolute()
    return str(path.relative_to(folder) if path.is_relative_to(folder) and folder == launch_folder() else path)
