"""Builds a ``NanWatch`` from the value of the environment variable ``NANWATCH``."""

import os
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser

from lightning_nanwatch.adapters.lightning.step_function import callbacks_so_far
from lightning_nanwatch.callbacks.nan_watch import NanWatch
from lightning_nanwatch.records.options import ACTIONS
from lightning_nanwatch.utils.hydra_run import launch_folder
from lightning_nanwatch.utils.nesting import require_shallow


def from_environment(value: str) -> list[NanWatch]:
    """Return the callback to add to the trainer that is being built, unless it has one.

    Raises:
        ValueError: If the value is neither a known word nor a file of valid options.
    """
    word = "raise" if value.lower() in ("1", "true", "yes", "on") else value.lower()
    return _unless_listed(NanWatch(word) if word in ACTIONS else _from_file(_find(value)))


def with_options(options: dict[str, Any]) -> list[NanWatch]:
    """The same, for the options of ``nanwatch run``."""
    return _unless_listed(NanWatch(**options))


def _unless_listed(watch: NanWatch) -> list[NanWatch]:
    watch._is_from_environment = True
    return [] if any(isinstance(each, NanWatch) for each in callbacks_so_far()) else [watch]


def _find(value: str) -> Path:
    """Look where the program was started too, since Hydra may have changed the working directory."""
    folders = [launch_folder(), Path.cwd(), Path(os.environ.get("PWD", ""))]
    for file in (folder / os.path.expanduser(value) for folder in folders):
        if file.is_file():
            os.environ["NANWATCH"] = str(file.absolute())  # The ranks that this process launches may start elsewhere.
            return file
    choices = ", ".join(ACTIONS)
    raise ValueError(f"NANWATCH must be 0, 1, {choices} or the path of a YAML file. There is no file {value!r}.")


def _from_file(file: Path) -> NanWatch:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(NanWatch)
    try:
        content = file.read_bytes()
        require_shallow(content)
        options = yaml.safe_load(content) or {}
        options = options.get("nanwatch", options) or {} if isinstance(options, dict) else options
        if not isinstance(options, dict):
            raise ValueError("it must hold lines such as `on_nonfinite: skip`")
        options |= {key: [options[key]] for key in ("track", "silence", "fatal") if isinstance(options.get(key), str)}
        return NanWatch(**parser.parse_object({key: each for key, each in options.items() if each is not None}))
    except (OSError, ValueError, TypeError, ArgumentError, yaml.YAMLError) as error:
        raise ValueError(f"NANWATCH names {file}, which is not a valid file of options: {error}") from error
