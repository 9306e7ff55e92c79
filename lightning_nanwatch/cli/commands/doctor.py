"""``nanwatch doctor``: test this machine's devices and links on values whose answers are known."""

import argparse
import json
import math
import sys
from functools import partial

from lightning_nanwatch.cli.errors import UsageError
from lightning_nanwatch.comm.launcher import Launcher, LaunchError, launch


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "nanwatch doctor",
        description="Test each device and each link on known values. No setting is changed. "
        "Exits 0 if nothing was found, 1 on a fault, 2 on misuse.",
        epilog="On several nodes: torchrun --nnodes N --nproc-per-node GPUS ... -m lightning_nanwatch doctor",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--accelerator", default="auto", choices=["auto", "cpu", "cuda", "gpu"], help="default: CUDA if there is a GPU"
    )
    parser.add_argument("--devices", type=int, metavar="N", help="how many (default: every GPU, or 2 CPU ranks)")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--soak", type=float, default=0.0, metavar="SECONDS", help="keep testing for this long")
    parser.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="when a probe counts as hung (default: 10 on CPU, 60 on CUDA)"
    )
    return parser


def run(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    if options.devices is not None and options.devices < 1:
        raise UsageError(f"--devices must be at least 1, got {options.devices}.")
    if not 0 <= options.soak < math.inf:
        raise UsageError(f"--soak must be 0 or more seconds, got {options.soak:g}.")
    if options.timeout is not None and not 0 < options.timeout <= 86400:
        raise UsageError(f"--timeout must be above 0 seconds and at most a day, got {options.timeout:g}.")
    try:
        return launch(partial(_examine, options))
    except LaunchError as error:
        raise UsageError(str(error)) from error


def _examine(options: argparse.Namespace, launcher: Launcher) -> int:
    """Runs in the launcher's host, so that only one process pays for importing torch."""
    from lightning_nanwatch.comm.process_set import SetupError, joined_processes
    from lightning_nanwatch.doctor.examination import assign_devices, examine
    from lightning_nanwatch.doctor.report import next_steps, render

    def progress(text: str) -> None:
        if processes.index == 0:
            print(f"nanwatch doctor: {text}", file=sys.stderr, flush=True)

    try:
        with joined_processes(launcher) as processes:
            assigned = assign_devices(
                processes, options.accelerator.replace("gpu", "cuda"), options.devices, options.timeout
            )
            report = examine(processes, assigned, options.soak, options.timeout, progress)
            report["next_steps"] = next_steps(report)
            if processes.index == 0:
                print(json.dumps(report, indent=2, allow_nan=False) if options.json else render(report), flush=True)
    except SetupError as error:
        print(f"nanwatch doctor: {error}", file=sys.stderr)
        return 2
    return int(not report["ok"])
