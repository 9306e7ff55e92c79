"""What the tests of devices and links return."""

import re
from dataclasses import dataclass, field

_CANNOT_RUN = re.compile(
    r"not implemented|not support|n't support|unsupported|not_supported|no kernel|no available kernel|out of memory"
    r"|unable to find an engine|alloc_failed|can't allocate|deterministic",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class HardwareFault:
    kind: str  # "device_fault" or "link_fault"
    symptom: str  # "wrong", "flaky", "zeros", "scrambled", "hang", "crash" or "error"
    ranks: list[int]
    probe: str
    evidence: str
    pairs: list[tuple[int, int]] = field(default_factory=list)  # The faulty links as (from, to), if known.


@dataclass(frozen=True)
class ProbeResult:
    """One probe on one device, over all its repeats."""

    probe: str
    runs: int = 0  # This is 0 if the device cannot run the probe.
    failures: int = 0
    error: float = 0.0  # The worst error, as a share of the tolerance.
    exact: bool = False  # Whether a healthy device has no error at all.
    steady: bool = True  # False if repeats that must give the same bits did not.
    note: str = ""
    raised: bool = False


@dataclass(frozen=True)
class BadTransfer:
    """Values that did not arrive as sent. ``source`` is None if the sender is unknown, as in a wrong sum."""

    probe: str
    source: int | None
    receiver: int
    symptom: str
    note: str


def cannot_run(error: Exception) -> bool:
    """Whether an error says only that this op, dtype or size is not available here."""
    return isinstance(error, (NotImplementedError, MemoryError)) or bool(_CANNOT_RUN.search(str(error)))


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]
