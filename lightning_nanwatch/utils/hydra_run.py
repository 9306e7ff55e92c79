"""What is known of a run under Hydra. Hydra is never imported for this, and none of its resolvers is called."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

TARGET = "_target_"


def _runtime() -> Any:
    module = sys.modules.get("hydra.core.hydra_config")
    return module.HydraConfig.get().runtime if module and module.HydraConfig.initialized() else None


def launch_folder() -> Path:
    """The folder in which the user has started the program. Hydra may have changed the working directory."""
    runtime = _runtime()
    return Path.cwd() if runtime is None else Path(runtime.cwd)


def saved_config() -> Path | None:
    """The file to which Hydra has written this run's config."""
    if (runtime := _runtime()) is None:
        return None
    folder = sys.modules["hydra.core.hydra_config"].HydraConfig.get().output_subdir
    file = Path(runtime.output_dir, folder or ".hydra", "config.yaml")
    return file if file.is_file() else None


def as_written(value: object) -> Any:
    """A config or a part of one as plain containers, with its interpolations unresolved. Anything else gives None."""
    omegaconf = sys.modules.get("omegaconf")
    return omegaconf.OmegaConf.to_container(value) if omegaconf and omegaconf.OmegaConf.is_config(value) else None


def parts_of(config: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dict and list in a config with its dotted key, the outer ones first.

    >>> [key for key, _ in parts_of({"a": {"b": [1]}, "c": 2})]
    ['', 'a', 'a.b']
    """
    if isinstance(config, dict | list):
        yield key, config
        for name, value in config.items() if isinstance(config, dict) else enumerate(config):
            yield from parts_of(value, f"{key}.{name}".removeprefix("."))


def key_of_class(config: Any, name: str) -> str | None:
    """The key of the part that instantiates a class of this name."""
    targets = {key: part[TARGET] for key, part in parts_of(config) if isinstance(part, dict) and TARGET in part}
    return next((key for key, target in targets.items() if str(target).rpartition(".")[2] == name), None)
