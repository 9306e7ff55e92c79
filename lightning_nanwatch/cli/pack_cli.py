"""The ``LightningCLI`` subclass that adds ``NanWatch``. Running a config and only loading one both use it."""

import os
import sys
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from typing_extensions import override

from lightning_nanwatch import NanWatch
from lightning_nanwatch.cli.config_parser import ConfigParser
from lightning_nanwatch.cli.errors import UsageError
from lightning_nanwatch.utils.nesting import require_shallow


class PackCLI(LightningCLI):
    """Takes any model and data module by class path, and gives the trainer exactly one ``NanWatch``.

    Its settings are under ``nanwatch``. A ``NanWatch`` that is listed in ``trainer.callbacks`` is used in place of
    ours, and a ``nanwatch`` setting overrides its own if that came from a flag or differs from the default.
    """

    def __init__(self, arguments: Sequence[str], **options: Any) -> None:
        self.arguments = list(arguments)
        if os.getcwd() not in sys.path:  # The path is absolute, since the parser moves to each config's folder.
            sys.path.insert(0, os.getcwd())
        super().__init__(args=self.arguments, parser_class=ConfigParser, **options)

    @property
    def settings(self) -> Namespace:
        """The parsed config, without the level that a subcommand adds."""
        return self.config[self.subcommand] if self.subcommand else self.config

    @override
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        keys = parser.add_class_arguments(NanWatch, "nanwatch", instantiate=False)
        self._pack_defaults = {key.removeprefix("nanwatch."): parser.get_default(key) for key in keys}

    @override
    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        for argument in self.arguments:
            try:
                require_shallow(argument.partition("=")[2] if argument.startswith("-") else argument)
            except ValueError as error:
                raise UsageError(f"the argument {argument[:40]!r}... cannot be read: {error}") from error
        # Lightning's version warns when it is given arguments while sys.argv has some too.
        self.config = parser.parse_args(self.arguments)

    @override
    def before_instantiate_classes(self) -> None:
        callbacks = _as_list(self.settings.trainer.callbacks)
        listed = [each for each in callbacks if _is_pack(each)]
        if listed:
            self._merge_pack_settings(listed[-1])
            self.settings.trainer.callbacks = [each for each in callbacks if each is listed[-1] or not _is_pack(each)]

    def trainer_settings(self) -> dict[str, Any]:
        """The keyword arguments for ``Trainer``, as objects, with the pack among the callbacks."""
        built = self.config_init[self.subcommand] if self.subcommand else self.config_init
        callbacks = _as_list(built.trainer.callbacks)
        if not any(isinstance(each, NanWatch) for each in callbacks):
            callbacks.append(NanWatch(**built.nanwatch))
        return {**built.trainer, "callbacks": callbacks}

    def _merge_pack_settings(self, listed: Namespace) -> None:
        """Make the listed pack and the ``nanwatch`` key agree, so that the saved config says one thing."""
        flags = {argument.partition("=")[0].rstrip("+") for argument in self.arguments}
        for name, default in self._pack_defaults.items():
            ours = f"nanwatch.{name}"
            theirs = f"init_args.{name}"
            if theirs not in listed:  # A subclass may not take this option.
                continue
            value = self.settings[ours]
            unchanged = _as_list(value) == _as_list(default)  # Parsing may turn a tuple into a list.
            if f"--{ours}" in flags or not unchanged:
                listed[theirs] = value
            else:
                self.settings[ours] = listed[theirs]


def _is_pack(callback: Namespace) -> bool:
    target = resolve_name(callback.class_path)
    return isinstance(target, type) and issubclass(target, NanWatch)


def _as_list(value: object) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
