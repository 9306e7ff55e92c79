"""Read config files however an editor or a shell saved them, and name the file in any complaint."""

import codecs
import os
import re
from argparse import ArgumentError
from typing import Any

import fsspec
from jsonargparse import Namespace
from jsonargparse.typing import Path
from lightning.pytorch.cli import LightningArgumentParser
from typing_extensions import override

from lightning_nanwatch.utils.nesting import require_shallow

_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_COMMENT = re.compile(r"""^\s*#.*|\s#[^'"]*$""")


def decode(content: bytes) -> str:
    r"""Return the text of a UTF-8, UTF-16 or UTF-32 file, without its byte-order mark and with plain line ends.

    Raises:
        ValueError: If a setting holds bytes of some other encoding. In a comment they do no harm.

    >>> decode("lr: 1e-3\r\n".encode("utf-16"))
    'lr: 1e-3\n'
    """
    encoding = next((name for marks, name in _MARKS if content.startswith(marks)), None)
    if encoding is None and b"\0" in content[:2]:
        encoding = "utf-16-be" if content.startswith(b"\0") else "utf-16-le"
    text = re.sub(r"\r+\n?", "\n", content.decode(encoding or "utf-8", errors="replace").lstrip("\ufeff"))
    for number, line in enumerate(text.split("\n"), start=1):
        if "\ufffd" in _COMMENT.sub("", line):
            raise ValueError(f"line {number} is not valid {(encoding or 'utf-8').upper()}. Save the file as UTF-8.")
    return text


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
        text = ""
        try:
            with fsspec.open(file.absolute, "rb") if file.is_fsspec else open(file.absolute, "rb") as stream:
                text = decode(stream.read())
            if not any(_COMMENT.sub("", line).strip() for line in text.split("\n")):
                raise ValueError("the file holds no settings.")
            require_shallow(text)
            with file.relative_path_context():
                return self.parse_string(text, os.path.basename(path), *args, **kwargs)
        except (ArgumentError, OSError, ValueError) as error:
            raise ArgumentError(None, f"{path}: {_explain(str(error), text)}") from error
        finally:
            self._open_files.pop()


def _explain(reason: str, text: str) -> str:
    if reason.startswith("Unexpected config"):  # The original message quotes the whole file.
        return "expected `key: value` settings, under keys such as model, data, trainer and nanwatch."
    invisible = re.search(r"^ *\t|^[^#\n]*\xa0", text, re.MULTILINE)
    if invisible and reason.startswith("Problems parsing config"):
        number = text.count("\n", 0, invisible.start()) + 1
        reason += f"\nLine {number} has a tab or a no-break space. YAML needs plain spaces."
    return reason.replace('in "<unicode string>", ', "at ")
