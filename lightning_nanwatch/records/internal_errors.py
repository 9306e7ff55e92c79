"""A failure of the pack's own costs a warning and some detail, never the training run."""

import os
from collections.abc import Callable

from lightning_nanwatch.records.console import logger
from lightning_nanwatch.records.incident import NanWatchError

#: With this variable set the pack's own failures are raised, so that the tests cannot pass over one.
STRICT = "NANWATCH_STRICT"


class RankLostError(RuntimeError):
    """Another rank failed or vanished while this one waited for it."""


class InternalErrors:
    """Turns exceptions into one warning for each job."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def warn_once(self, key: str, text: str) -> None:
        if key not in self._said:
            self._said.add(key)
            logger.warning(f"NanWatch warning: {text}")

    def tolerated(
        self, job: str, outcome: str = "Training goes on without it.", then: Callable[[], None] | None = None
    ) -> "Tolerance":
        """A context in which an exception only draws a warning that ``job`` could not be done.

        Args:
            outcome: What follows from that for the run.
            then: Called after each such exception.
        """
        return Tolerance(self, job, outcome, then)


class Tolerance:
    """A class, since a generator's context costs several times as much and this is entered at every step."""

    def __init__(self, failures: InternalErrors, job: str, outcome: str, then: Callable[[], None] | None) -> None:
        self._errors, self._job, self._outcome, self._then = failures, job, outcome, then

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, (NanWatchError, RankLostError)):
            return False
        if os.environ.get(STRICT) and not isinstance(error, OSError):
            return False
        self._errors.warn_once(self._job, f"could not {self._job} ({type(error).__name__}: {error}). {self._outcome}")
        if self._then is not None:
            self._then()
        return True
