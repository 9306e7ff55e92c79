"""``nanwatch demo``: ``nanwatch fit`` on a packaged config, with quiet output and a closing summary."""

import argparse
import logging
import os
import shlex
import warnings
from importlib.util import find_spec
from typing import TYPE_CHECKING

from lightning_nanwatch.cli.errors import UsageError
from lightning_nanwatch.demo import CONFIGS

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_ADVICE = (  # A demo's viewer cannot act on these tuning hints and notices between libraries.
    ".*does not have many workers",
    ".*GPU available but not used",
    ".*LeafSpec",
    ".*functional.all_gather is deprecated",
)


def run(arguments: list[str]) -> int:
    scenarios = _scenarios()
    listing = "scenarios:\n" + "\n".join(f"  {name:<19}{symptom}" for name, symptom in scenarios.items())
    parser = argparse.ArgumentParser(
        prog="nanwatch demo",
        usage="%(prog)s [-h] [SCENARIO] [options]",
        description="Train a BatchNorm CNN on scikit-learn's digits on 2 ranks, with one corrupt sample.\n"
        "Or name a scenario: a reported failure, staged on 2 CPU ranks with a stand-in for its cause.",
        epilog=f"{listing}\n\nTakes any option of `nanwatch fit`, such as --nanwatch.on_nonfinite raise.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    _, overrides = parser.parse_known_args(arguments)
    # Only the first word can be a name: a later one may be the value of an option.
    scenario = overrides.pop(0) if overrides and not overrides[0].startswith("-") else None
    if scenario is not None and scenario not in scenarios:
        raise UsageError(f"{scenario!r} is not one of the {listing}")
    if find_spec("sklearn") is None:
        raise UsageError('the demo needs its extra: pip install ".[demo]" in a checkout, or pip install scikit-learn')
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # torch reads this on import, here and in the other rank.

    import torch

    from lightning_nanwatch.cli.launch import launch

    _quieten()
    experiment = "digits.yaml" if scenario is None else f"scenarios/{scenario}.yaml"
    configs = [f"--config={CONFIGS / name}" for name in (experiment, "cpu_2_ranks.yaml")]
    if scenario is not None:
        return launch("fit", [*configs, *overrides])
    devices = ["--trainer.accelerator", "cuda"] if torch.cuda.device_count() >= 2 else []
    return launch("fit", [*configs, *devices, *overrides], then=_summarise)


def _scenarios() -> dict[str, str]:
    """Each scenario's name, and the symptom that its config opens with."""
    files = sorted((CONFIGS / "scenarios").glob("*.yaml"))
    return {file.stem: file.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ") for file in files}


def _quieten() -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in _ADVICE:
        warnings.filterwarnings("ignore", message)
    warnings.filterwarnings("ignore", category=DeprecationWarning)


def _summarise(trainer: "Trainer") -> None:
    folder = trainer.log_dir  # This is a broadcast, so every rank must read it.
    if not trainer.is_global_zero:
        return
    if "val_accuracy" in trainer.callback_metrics:
        print(f"\nFinal validation accuracy: {trainer.callback_metrics['val_accuracy']:.1%}")
    if folder is not None and trainer.logger is not None:
        print(f"See each rank's curves:    tensorboard --logdir {shlex.quote(folder)}")
