"""``nanwatch parity``: compare a config's first batch on one device and split over several."""

import argparse
from typing import Any

from lightning_nanwatch.cli.errors import UsageError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "nanwatch parity",
        description="Run a config's first training batch on one device and split over several. "
        "Exits 0 if the gradients agree, 1 if they differ, 2 if they cannot be compared.",
        epilog="Any other option overrides the config, as in `nanwatch fit`.",
        allow_abbrev=False,
    )
    parser.add_argument("--devices", type=int, default=2, help="how many ranks share the batch (default: 2)")
    parser.add_argument("--accelerator", default="auto", help="cpu, cuda, or auto: CUDA if there are enough GPUs")
    parser.add_argument(
        "--sync-batchnorm",
        "--sync_batchnorm",
        action=argparse.BooleanOptionalAction,
        help="share BatchNorm statistics; by default as the config says",
    )
    parser.add_argument("--timeout", type=float, default=120.0, help="seconds that the step may take (default: 120)")
    parser.add_argument("--config", action="append", default=[], help="a config; repeat it to stack several")
    return parser


def run(arguments: list[str]) -> int:
    parser = _parser()
    options, overrides = parser.parse_known_args(arguments)
    if options.devices < 2:
        raise UsageError(f"--devices must be at least 2, got {options.devices}.")
    if not (options.config or overrides):
        raise UsageError("name the model and its data with --config FILE.")
    from lightning_nanwatch.cli.experiment import load_experiment
    from lightning_nanwatch.parity.comparison import check_parity
    from lightning_nanwatch.parity.first_batch import first_batch
    from lightning_nanwatch.parity.report import ParityError
    from lightning_nanwatch.reporting.message import plain

    configs = [word for each in options.config for word in ("--config", each)]
    experiment = load_experiment([*configs, *overrides], parser.prog)
    sync = _syncs(experiment.trainer_settings) if options.sync_batchnorm is None else options.sync_batchnorm
    try:
        batch, samples = first_batch(experiment.model, experiment.datamodule, options.devices)
        report = check_parity(
            experiment.model,
            batch,
            options.devices,
            options.accelerator,
            sync,
            samples=samples,
            timeout=options.timeout,
        )
    except (ValueError, ParityError) as error:
        raise UsageError(plain(str(error))) from error
    print(plain(report.message))
    return int(not report.ok)


def _syncs(settings: dict[str, Any]) -> bool:
    from lightning_nanwatch import NanWatch, SyncBatchNorm

    ours = [each for each in settings["callbacks"] if isinstance(each, (NanWatch, SyncBatchNorm))]
    return bool(settings.get("sync_batchnorm")) or any(each.syncs_batchnorm for each in ours)
