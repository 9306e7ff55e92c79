"""Turns an exception in this package's own code into a warning, so that it never ends the training run."""

import os
import re
from collections.abc import Callable

from lightning_nanwatch.records.console import logger
from lightning_nanwatch.records.incident import NanWatchError

#: If this environment variable is set, such exceptions (except ``OSError``) are raised, so that tests see them.
STRICT = "NANWATCH_STRICT"
_FAILED_KERNEL = re.compile(r"device-side assert|illegal memory access")


class RankLostError(RuntimeError):
    """Another rank failed or vanished while this one waited for it."""


class DeviceLostError(BaseException):
    """An error has left the device unusable. This is no ``Exception``, so that no code goes on after it."""


def is_device_error(error: BaseException) -> bool:
    """Whether this is an error after which a GPU fails every further op of the process."""
    text = str(error) if isinstance(error, RuntimeError) else ""
    is_sticky = bool(re.search(r"(CUDA|HIP) error", text) or _FAILED_KERNEL.search(text))
    return is_sticky and not re.search(r"out of memory|ALLOC_FAILED|NOT_SUPPORTED", text)


class InternalErrors:
    """Turns exceptions into warnings, and gives at most one warning for each job."""

    def __init__(self) -> None:
        self._warned: set[str] = set()
        #: Once this is set, the pack runs no more ops on the device.
        self.device_is_lost = False

    def go_on_from(self, earlier: "InternalErrors") -> None:
        """Do not repeat the warnings that were given earlier in the same run."""
        self._warned |= earlier._warned

    def warn_once(self, key: str, text: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            logger.warning(f"NanWatch warning: {text}")

    def tolerated(
        self, job: str, outcome: str = "Training goes on without it.", then: Callable[[], None] | None = None
    ) -> "Tolerance":
        """Return a context in which an exception only draws a warning that ``job`` could not be done.

        The warning ends with ``outcome``, which says what this means for the run. ``then`` is called after each
        exception.
        """
        return Tolerance(self, job, outcome, then)


class Tolerance:
    """The context that ``tolerated`` returns. Every step enters it, and a class is far cheaper than a generator."""

    def __init__(self, errors: InternalErrors, job: str, outcome: str, then: Callable[[], None] | None) -> None:
        self._errors = errors
        self._job = job
        self._outcome = outcome
        self._then = then

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, (NanWatchError, RankLostError)):
            return False
        if not _FAILED_KERNEL.search(str(error)):  # Such an error comes again at the user's next op, and ends the run.
            if os.environ.get(STRICT) and not isinstance(error, OSError):
                return False
            text = f"could not {self._job} ({type(error).__name__}: {error}). {self._outcome}"
            self._errors.warn_once(self._job, text)
        if self._then is not None:
            self._then()
        return True
