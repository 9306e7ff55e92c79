"""Build what config files describe, without running it."""

from argparse import ArgumentError
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningArgumentParser
from typing_extensions import override

from lightning_nanwatch.cli.errors import as_misuse
from lightning_nanwatch.cli.pack_cli import PackCLI


@dataclass(frozen=True)
class Experiment:
    """A config's objects. ``Trainer(**trainer_settings)`` is the trainer that it describes, with the pack on."""

    model: LightningModule
    datamodule: LightningDataModule | None
    trainer_settings: dict[str, Any]
    ckpt_path: str | None


def load_experiment(arguments: Sequence[str], prog: str = "nanwatch") -> Experiment:
    """Build an ``Experiment`` from the arguments that ``nanwatch fit`` takes, such as ``["--config", "run.yaml"]``.

    The config's seed is applied. No ``Trainer`` is made, so a cluster's config loads on a machine without GPUs, and
    the checkpoint is not opened.

    Raises:
        UsageError: If an argument or a config is wrong.
    """
    with as_misuse(ArgumentError, ValueError):
        cli = _Loader(arguments, run=False, save_config_callback=None, parser_kwargs={"prog": prog})
        return Experiment(cli.model, cli.datamodule, cli.trainer_settings(), cli.settings.ckpt_path)


class _Loader(PackCLI):
    @override
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        # A saved config also holds the arguments of the trainer's method.
        parser.add_argument("--ckpt_path", type=str | None, help="Path of a checkpoint.")
        parser.add_argument("--weights_only", type=bool | None, help="Ignored.")
        parser.add_argument("--verbose", type=bool | None, help="Ignored.")

    @override
    def instantiate_trainer(self, **kwargs: Any) -> Any:
        return None
