"""Run the trainer's ``fit``, ``validate`` or ``test`` from command-line arguments.

Lightning starts the other ranks by running the same command line again, so all of this happens in every rank.
"""

import os
import re
import sys
import time
import zipfile
from argparse import ArgumentError
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pickle import PROTO, UnpicklingError
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.multiprocessing import ProcessRaisedException
from typing_extensions import override

from lightning_nanwatch import NanWatchError
from lightning_nanwatch.cli.errors import UsageError, as_misuse
from lightning_nanwatch.cli.gpus import check_gpus
from lightning_nanwatch.cli.pack_cli import PackCLI
from lightning_nanwatch.cli.saved_config import SaveConfig

_LAUNCHER_PID = "NANWATCH_LAUNCHER_PID"
_LAUNCHER_WAIT_SECONDS = 5.0
_CHECKPOINT_KEYWORDS = ("last", "hpc", "registry")  # "best" is missing because a new process has no best one.


def launch(method: str, arguments: Sequence[str], then: Callable[[Trainer], None] | None = None) -> int:
    """Run ``Trainer.<method>`` and return the exit status. If it ends well, ``then`` is called on every rank."""
    launched_by_us = os.environ.get(_LAUNCHER_PID) == str(os.getppid())
    os.environ[_LAUNCHER_PID] = str(os.getpid())
    try:
        with as_misuse(MisconfigurationException), ExitStack() as building:
            building.enter_context(as_misuse(ArgumentError, UnpicklingError, ValueError))
            trainer = _Runner(method, arguments, on_built=building.close).trainer
    except NanWatchError as error:
        summary = str(error)
    except ProcessRaisedException as error:  # The spawn and fork launchers pass the traceback as text.
        match = re.search(r"^[\w.]*\bNanWatchError: (.*)", str(error), re.MULTILINE | re.DOTALL)
        if match is None:
            raise
        summary = match[1].strip()
    else:
        if then is not None:
            then(trainer)
        return 0
    rank_zero_only(print)(f"nanwatch: {summary}", file=sys.stderr, flush=True)
    if launched_by_us:
        _let_launcher_exit()
    return 1


def _let_launcher_exit() -> None:
    """Wait for the launching rank to exit. Lightning kills it if another fails first, and its status is lost."""
    launcher = os.getppid()
    deadline = time.monotonic() + _LAUNCHER_WAIT_SECONDS
    while os.getppid() == launcher and time.monotonic() < deadline:
        time.sleep(0.05)


def _check_checkpoint(path: str) -> None:
    if "://" in path or path.partition(":")[0] in _CHECKPOINT_KEYWORDS:
        return
    path = os.path.expanduser(path)
    if not os.path.exists(path):
        raise UsageError(f"ckpt_path: {path} does not exist.")
    if os.path.isfile(path) and not zipfile.is_zipfile(path):
        with open(path, "rb") as file:
            if file.read(1) != PROTO:  # torch's older format is a bare pickle.
                raise UsageError(f"ckpt_path: {path} is not a checkpoint, or was cut short.")


class _Runner(PackCLI):
    def __init__(self, method: str, arguments: Sequence[str], on_built: Callable[[], None]) -> None:
        self._method = method
        self._on_built = on_built
        super().__init__([method, *arguments], save_config_callback=SaveConfig, parser_kwargs={"prog": "nanwatch"})

    @override
    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        return {self._method: LightningCLI.subcommands()[self._method]}  # Each parser is slow to build.

    @override
    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        super().parse_arguments(parser, args)
        if checkpoint := self.config[self._method].ckpt_path:  # Lightning opens it next, for its hyperparameters
            _check_checkpoint(str(checkpoint))

    @override
    def before_instantiate_classes(self) -> None:
        super().before_instantiate_classes()
        check_gpus(self.settings.trainer.accelerator, self.settings.trainer.devices)

    @override
    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        return super().instantiate_trainer(**{**self.trainer_settings(), **kwargs})

    @override
    def after_instantiate_classes(self) -> None:
        cluster = getattr(self.trainer.strategy, "cluster_environment", None)
        if cluster is not None:  # Validate now, while a ValueError still counts as misuse.
            cluster.validate_settings(num_devices=self.trainer.num_devices, num_nodes=self.trainer.num_nodes)
        self._on_built()
