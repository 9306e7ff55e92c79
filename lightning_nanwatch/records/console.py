"""The package's logger, whose messages appear once on standard error unless the user routes them elsewhere.

Messages go through ``logging`` and not ``warnings``, because a warning filter could raise on only one of the ranks.
"""

import logging
import sys
from contextlib import suppress

from lightning_nanwatch.records.redaction import redact

logger = logging.getLogger("lightning_nanwatch")


def _is_console(handler: logging.Handler) -> bool:
    streams = (sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__)
    return getattr(handler, "stream", False) in streams or hasattr(handler, "console")  # Rich's handler has a console.


class _DefaultHandler(logging.Handler):
    """Writes to standard error, unless the user has added a handler or the root logger will show the message."""

    def emit(self, record: logging.LogRecord) -> None:
        above = [each for each in logging.root.handlers if logger.propagate and record.levelno >= each.level]
        if logger.handlers == [self] and not any(map(_is_console, above)):
            with suppress(OSError, ValueError, AttributeError):  # A closed stream must not end the training run.
                sys.stderr.write(f"{record.getMessage()}\n")
                sys.stderr.flush()


def _redact(record: logging.LogRecord) -> bool:
    record.msg = redact(record.getMessage())
    record.args = None
    return True


logger.setLevel(logger.level or logging.INFO)
logger.addFilter(_redact)
logger.addHandler(_DefaultHandler())
