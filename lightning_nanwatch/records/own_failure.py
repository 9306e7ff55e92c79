"""A failure of the pack's own costs a warning and some detail, never the training run."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lightning_nanwatch.records.incident import NanWatchError

#: With this variable set the pack's own failures are raised, so that the tests cannot pass over one.
STRICT = "NANWATCH_STRICT"


class RankLostError(RuntimeError):
    """Another rank failed or vanished while this one waited for it."""


def say(text: str) -> None:
    """Print to standard error. Not ``warnings.warn``, which a filter could turn into an exception on one rank."""
    with suppress(OSError, ValueError):
        print(text, file=sys.stderr, flush=True)


class OwnFailures:
    """Turns exceptions into one warning for each job."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def warn_once(self, key: str, text: str) -> None:
        if key not in self._said:
            self._said.add(key)
            say(f"NanWatch warning: {text}")

    @contextmanager
    def tolerated(self, job: str) -> Iterator[None]:
        try:
            yield
        except (NanWatchError, RankLostError):
            raise
        except Exception as error:
            if os.environ.get(STRICT) and not isinstance(error, OSError):
                raise
            self.warn_once(job, f"could not {job} ({type(error).__name__}: {error}). The run is not affected.")
