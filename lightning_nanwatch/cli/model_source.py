"""Builds the model that ``nanwatch replay`` runs, from its class or from a config."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from lightning_nanwatch.cli import hydra_config
from lightning_nanwatch.cli.errors import UsageError
from lightning_nanwatch.records.bundle import Bundle
from lightning_nanwatch.reporting.message import plain
from lightning_nanwatch.utils.patches import Patches

IN_PYTHON = "Build the model in Python, and call lightning_nanwatch.replay_bundle(path, model)."


class _TrainingBegins(BaseException):
    """A script with no ``if __name__ == "__main__"`` has come to its ``Trainer``."""


def build(bundle: Bundle, name: str | None, configs: list[str], script: str | None) -> Any:
    sys.path.insert(0, os.getcwd())
    if script is not None:
        sys.path.insert(0, str(Path(script).resolve().parent))
    if any(map(hydra_config.is_hydras, configs)):
        config = hydra_config.load(configs)
        main = _script(script) if script else None  # It may register resolvers.
        kind = _find_class(name, script) if name else None
        return hydra_config.build(config, bundle, kind, main)
    if configs and name:
        raise UsageError("pass --model or --config. They go together only with a config of Hydra's.")
    if configs:
        from lightning_nanwatch.cli.experiment import load_experiment

        return load_experiment([word for each in configs for word in ("--config", each)], "nanwatch replay").model
    if name is None:
        raise UsageError(
            f"name the model with --model or --config. The bundle was recorded from {plain(str(bundle.model_class))}."
        )
    kind = _find_class(name, script)
    try:
        return kind(**bundle.hyperparameters)
    except TypeError as error:
        remedy = "Add the run's Hydra config with --config." if bundle.config_keys else IN_PYTHON
        raise UsageError(f"cannot build {name} from the saved hyperparameters ({error}). {remedy}") from error


@contextmanager
def _without_training(file: Path) -> Iterator[None]:
    def stop(*_: object, **__: object) -> None:
        raise _TrainingBegins

    with Patches() as patches, suppress(_TrainingBegins, SystemExit):
        patches.set(sys, "argv", [str(file)])
        for package in ("lightning.pytorch", "pytorch_lightning"):
            patches.set_on_class(importlib.import_module(package).Trainer, "__init__", stop)
        yield


def _run_file(place: str) -> ModuleType:
    file = Path(place).resolve(strict=True)
    if (known := sys.modules.get(file.stem)) is not None and getattr(known, "__file__", None) == str(file):
        return known
    sys.path.insert(0, str(file.parent))
    spec: Any = importlib.util.spec_from_file_location(file.stem, file)
    module = sys.modules[file.stem] = importlib.util.module_from_spec(spec)
    with _without_training(file):
        spec.loader.exec_module(module)
    return module


def _import(place: str) -> ModuleType:
    return _run_file(place) if place.endswith(".py") else importlib.import_module(place)


def _script(place: str) -> ModuleType:
    try:
        return _import(place)
    except (ImportError, OSError) as error:
        raise UsageError(f"cannot load --script {place}: {error}") from error


def _find_class(name: str, script: str | None) -> Any:
    place, _, attribute = name.rpartition(":" if ":" in name else ".")
    try:
        if script and not place.endswith(".py") and importlib.util.find_spec(place.partition(".")[0]) is None:
            _script(script)  # It adds the model's folder to the path.
        kind = getattr(_import(place), attribute)
    except (ImportError, AttributeError, OSError, ValueError) as error:
        raise UsageError(f"cannot load --model {name}: {error}") from error
    if not (isinstance(kind, type) and hasattr(kind, "training_step")):
        remedy = "For a bundle from `guard`, call replay_bundle(path, model, compute_loss=compute_loss) in Python."
        raise UsageError(f"--model {name} is not a LightningModule class. {remedy}")
    return kind
