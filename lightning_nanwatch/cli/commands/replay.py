"""``nanwatch replay``: run a recorded step again in this process."""

import argparse

from lightning_nanwatch.cli.errors import UsageError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "nanwatch replay",
        description="Run the step in a replay bundle again. Exits 1 if it fails, 0 if it passes, 2 on misuse.",
    )
    parser.add_argument("bundle", help="the bundle's folder, as named in the incident")
    parser.add_argument("--model", help="package.module.Class or file.py:Class, built from the saved hyperparameters")
    parser.add_argument(
        "--config", action="append", default=[], help="the run's config, ours or Hydra's; repeat it to stack several"
    )
    parser.add_argument("--script", help="the run's script, if the model or the config needs it to be imported")
    parser.add_argument(
        "--device",
        action="append",
        default=[],
        help="such as cpu or cuda:1; by default the recorded type. Repeat it to compare devices op by op",
    )
    parser.add_argument("--precision", help="such as 32-true; by default the recorded one")
    return parser


def run(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    from lightning_nanwatch.adapters.offline_replay import replay_bundle
    from lightning_nanwatch.cli.model_source import build
    from lightning_nanwatch.records.bundle import Bundle, BundleError
    from lightning_nanwatch.reporting.message import plain

    try:
        bundle = Bundle.read(options.bundle)
        _check_setting(options.device, options.precision)
        model = build(bundle, options.model, options.config, options.script)
        report = replay_bundle(options.bundle, model, options.device, options.precision)
    except BundleError as error:
        raise UsageError(plain(str(error))) from error
    print(plain(report.message))
    return int(report.outcome == "reproduced")


def _check_setting(devices: list[str], precision: str | None) -> None:
    import torch

    precisions = ("16-mixed", "bf16-mixed", "16-true", "bf16-true", "32-true", "64-true")
    if precision not in (None, *precisions):
        raise UsageError(f"--precision must be one of {', '.join(precisions)}.")
    for device in devices:
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError) as error:
            raise UsageError(f"the device {device!r} cannot be used here: {str(error).splitlines()[0]}") from error
