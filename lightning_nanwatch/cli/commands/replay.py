"""``nanwatch replay``: run a recorded step again in this process."""

import argparse
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from lightning_nanwatch.cli.errors import UsageError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "nanwatch replay",
        description="Run the step in a replay bundle again. Exits 1 if it fails, 0 if it passes, 2 on misuse.",
    )
    parser.add_argument("bundle", help="the bundle's folder, as named in the incident")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", help="package.module.Class or file.py:Class, built from the saved hyperparameters")
    source.add_argument("--config", action="append", help="the run's config; repeat it to stack several")
    parser.add_argument("--device", help="such as cpu or cuda:1; by default the recorded type, if there is one here")
    parser.add_argument("--precision", help="such as 32-true; by default the recorded one")
    return parser


def run(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    from lightning_nanwatch.adapters.offline_replay import replay_bundle
    from lightning_nanwatch.records.bundle import Bundle, BundleError
    from lightning_nanwatch.reporting.message import plain

    try:
        bundle = Bundle.read(options.bundle)
        _check_setting(options.device, options.precision)
        if options.config:
            from lightning_nanwatch.cli.experiment import load_experiment

            model = load_experiment([word for each in options.config for word in ("--config", each)], parser.prog).model
        elif options.model:
            model = _build(options.model, bundle.hyperparameters)
        else:
            recorded = plain(str(bundle.model_class))
            raise UsageError(f"name the model with --model or --config. The bundle was recorded from {recorded}.")
        report = replay_bundle(options.bundle, model, options.device, options.precision)
    except BundleError as error:
        raise UsageError(plain(str(error))) from error
    print(plain(report.message))
    return int(report.outcome == "reproduced")


def _check_setting(device: str | None, precision: str | None) -> None:
    import torch

    precisions = ("16-mixed", "bf16-mixed", "16-true", "bf16-true", "32-true", "64-true")
    if precision not in (None, *precisions):
        raise UsageError(f"--precision must be one of {', '.join(precisions)}.")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"the device {device!r} cannot be used here: {str(error).splitlines()[0]}") from error


def _find_class(name: str) -> Any:
    place, _, attribute = name.rpartition(":" if ":" in name else ".")
    try:
        if not place.endswith(".py"):
            sys.path.insert(0, os.getcwd())
            return getattr(importlib.import_module(place), attribute)
        file = Path(place).resolve(strict=True)
        sys.path.insert(0, str(file.parent))
        spec: Any = importlib.util.spec_from_file_location(file.stem, file)
        module = sys.modules[file.stem] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return getattr(module, attribute)
    except (ImportError, AttributeError, OSError, ValueError) as error:
        raise UsageError(f"cannot load --model {name}: {error}") from error


def _build(name: str, hyperparameters: dict[str, object]) -> Any:
    kind = _find_class(name)
    if not (isinstance(kind, type) and hasattr(kind, "training_step")):
        remedy = "For a bundle from `guard`, call replay_bundle(path, model, compute_loss=compute_loss) in Python."
        raise UsageError(f"--model {name} is not a LightningModule class. {remedy}")
    try:
        return kind(**hyperparameters)
    except TypeError as error:
        raise UsageError(f"cannot build {name} from the saved hyperparameters ({error}). Use --config.") from error
