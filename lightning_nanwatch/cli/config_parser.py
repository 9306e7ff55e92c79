"""Read config files in the encodings that YAML allows, and name the file in any complaint."""

import os
import re
from argparse import ArgumentError
from typing import Any

import fsspec
import yaml
from jsonargparse import Namespace
from jsonargparse.typing import Path
from lightning.pytorch.cli import LightningArgumentParser
from typing_extensions import override

from lightning_nanwatch.utils.nesting import require_shallow

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # jsonargparse makes the same choice.


class ConfigParser(LightningArgumentParser):
    """Lightning's parser, raising ``ArgumentError`` where that would print its usage and exit."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "exit_on_error": False})
        self._open_files: list[str] = []

    @override
    def parse_path(self, path: str | os.PathLike, *args: Any, **kwargs: Any) -> Namespace:
        if path == "-":
            return super().parse_path(path, *args, **kwargs)
        file = Path(path, mode="fsr")
        if file.absolute in self._open_files:
            raise ArgumentError(None, f"{path} includes itself.")
        self._open_files.append(file.absolute)
        try:
            with fsspec.open(file.absolute, "rb") if file.is_fsspec else open(file.absolute, "rb") as stream:
                text = _text(stream.read())
            _require_settings(text)
            with file.relative_path_context():
                return self.parse_string(text, os.path.basename(path), *args, **kwargs)
        except (ArgumentError, OSError, ValueError) as error:
            raise ArgumentError(None, f"{path}: {error}") from error
        finally:
            self._open_files.pop()


def _text(content: bytes) -> str:
    """jsonargparse takes only text, and its own loader is the one that reads ``1e-3`` as a number."""
    try:
        return content.decode(yaml.reader.Reader(content).encoding)
    except yaml.reader.ReaderError as error:
        if error.encoding == "unicode":
            cause = f"it holds the character U+{error.character:04X}, which YAML does not allow"
        else:
            line = content.count(b"\n", 0, error.position) + 1
            cause = f"line {line} is not valid {error.encoding.upper()}"
        raise ValueError(f"{cause}. Save the file as UTF-8.") from error


def _require_settings(text: str) -> None:
    require_shallow(text)
    try:
        root = yaml.compose(text, _LOADER)
    except yaml.YAMLError as error:
        reason = str(error).replace('in "<unicode string>", ', "at ")
        if invisible := re.search(r"^ *\t|^[^#\n]*\xa0", text, re.MULTILINE):
            line = text.count("\n", 0, invisible.start()) + 1
            reason += f"\nLine {line} has a tab or a no-break space. YAML needs plain spaces."
        raise ValueError(f"it is not valid YAML: {reason}") from error
    if root is None:
        raise ValueError("the file holds no settings.")
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("expected `key: value` settings, under keys such as model, data, trainer and nanwatch.")
