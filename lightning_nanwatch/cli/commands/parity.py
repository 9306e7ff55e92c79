"""``nanwatch parity``: compare one device with several, for the user's own command or for a config's first batch."""

import argparse
import json
import os
import signal
import sys
import tempfile
from contextlib import ExitStack, redirect_stdout
from functools import partial
from typing import Any

from lightning_nanwatch.cli.errors import UsageError


def _count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "nanwatch parity",
        usage="%(prog)s [options] -- COMMAND\n       %(prog)s [options] --config FILE",
        description="Run your multi-device command for a few steps, and again on one rank with the same weights and "
        "samples. Exits 0 if the maths agree, 1 if they differ, 2 if they cannot be compared.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--json", action="store_true", help="print the result as JSON")
    add("--devices", type=int, help="how many ranks to compare (default: the command's own number, or 2)")
    add("--accelerator", default="auto", help="cpu, cuda, or auto")
    add("--timeout", type=float, help="seconds without progress before a run fails (default: 300, or 120 for a config)")
    add = parser.add_argument_group("for a command").add_argument
    add("--steps", type=_count, default=3, help="how many updates to compare (default: 3)")
    add("--samples", type=_count, help="take at most this many samples from each rank's batch")
    add("--val-batches", type=_count, default=8, help="how many validation batches each rank takes (default: 8)")
    add(
        "--allow-host", action="append", default=[], metavar="HOST", help="let the command reach this host for its data"
    )
    add("--without-landlock", action="store_true", help="run although writes from outside Python cannot be stopped")
    about = "Only the first batch is compared. Any other option overrides the config, as in `nanwatch fit`."
    add = parser.add_argument_group("for a config", about).add_argument
    add("--config", action="append", default=[], help="a config; repeat it to stack several")
    add(
        "--sync-batchnorm",
        "--sync_batchnorm",
        action=argparse.BooleanOptionalAction,
        help="share BatchNorm statistics; by default as the config says",
    )
    return parser


def run(arguments: list[str]) -> int:
    parser = _parser()
    at = arguments.index("--") if "--" in arguments else len(arguments)
    command = arguments[at + 1 :]
    options, others = parser.parse_known_args(arguments[:at])
    if options.devices is not None and options.devices < 2:
        raise UsageError(f"--devices must be at least 2, got {options.devices}.")
    if options.timeout is not None and not options.timeout > 0:
        raise UsageError(f"--timeout must be a positive number of seconds, got {options.timeout:g}.")
    if command and (others or options.config or options.sync_batchnorm is not None):
        word = others[0] if others else "--config" if options.config else "--sync-batchnorm"
        raise UsageError(f"{word!r} is not an option for a command. The command's own options go after `--`.")
    if not (command or options.config or (others and others[0].startswith("-"))):
        raise UsageError(
            "put your command after `--`, as in `nanwatch parity -- python train.py`, or give --config FILE."
        )
    from lightning_nanwatch.parity.differences import ParityError
    from lightning_nanwatch.reporting.message import plain

    try:
        is_ok, text, data = _of_command(command, options) if command else _of_config(options, others, parser.prog)
    except (ValueError, ParityError) as error:
        raise UsageError(plain(f"{'cannot compare: ' * bool(command)}{error}")) from error
    print(json.dumps(data, indent=2) if options.json else plain(text))
    return int(not is_ok)


def _of_command(command: list[str], options: argparse.Namespace) -> tuple[bool, str, dict[str, Any]]:
    from lightning_nanwatch.attach.command import attaching_environment
    from lightning_nanwatch.parity.command.comparison import Comparison
    from lightning_nanwatch.parity.command.runs import Runs
    from lightning_nanwatch.parity.probe.order import Order
    from lightning_nanwatch.parity.sandbox import landlock

    if options.accelerator not in ("auto", "cpu", "cuda", "gpu"):
        raise UsageError(f"--accelerator must be auto, cpu or cuda, got {options.accelerator!r}.")
    if not (options.without_landlock or landlock.version()):
        raise UsageError(
            "this system lacks Landlock, which came with Linux 5.13, so nothing could keep a C library or a shell in "
            "your command from changing your files. If Python does all its writing, pass --without-landlock."
        )
    environment = attaching_environment() | ({"CUDA_VISIBLE_DEVICES": ""} if options.accelerator == "cpu" else {})
    environment.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // (options.devices or 2))))
    order = Order(
        steps=options.steps,
        validation_batches=options.val_batches,
        samples=options.samples,
        devices=options.devices,
        allowed_hosts=tuple(options.allow_host),
        uses_landlock=not options.without_landlock,
    )
    with ExitStack() as patches:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # The command is ended on the way out.
            patches.callback(signal.signal, number, signal.signal(number, lambda number, _: sys.exit(128 + number)))
        root = patches.enter_context(tempfile.TemporaryDirectory(prefix="nanwatch-", ignore_cleanup_errors=True))
        runs = Runs(command, environment, root, options.timeout or 300.0, partial(print, file=sys.stderr))
        report = Comparison(runs, order).report()
    return report.ok, report.text(), report.to_json()


def _of_config(options: argparse.Namespace, overrides: list[str], prog: str) -> tuple[bool, str, dict[str, Any]]:
    from lightning_nanwatch.cli.experiment import load_experiment
    from lightning_nanwatch.parity.comparison import check_parity
    from lightning_nanwatch.parity.first_batch import first_batch

    devices = options.devices or 2
    configs = [word for each in options.config for word in ("--config", each)]
    with redirect_stdout(sys.stderr if options.json else sys.stdout):
        experiment = load_experiment([*configs, *overrides], prog)
        batch, samples = first_batch(experiment.model, experiment.datamodule, devices)
    sync = _syncs(experiment.trainer_settings) if options.sync_batchnorm is None else options.sync_batchnorm
    report = check_parity(
        experiment.model, batch, devices, options.accelerator, sync, samples=samples, timeout=options.timeout or 120.0
    )
    return report.ok, report.message, {"ok": report.ok, "differences": [each.to_json() for each in report.differences]}


def _syncs(settings: dict[str, Any]) -> bool:
    from lightning_nanwatch import NanWatch, SyncBatchNorm

    ours = [each for each in settings["callbacks"] if isinstance(each, (NanWatch, SyncBatchNorm))]
    return bool(settings.get("sync_batchnorm")) or any(each.syncs_batchnorm for each in ours)
