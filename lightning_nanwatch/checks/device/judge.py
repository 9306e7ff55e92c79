"""Judges whether the gradient that came out of the all-reduce is the mean of those that went in."""

import re

import numpy as np

from lightning_nanwatch.records.damaged_table import LINK_REMEDY
from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident

_LOSSY = re.compile(
    r"compress|powersgd|quantiz|fp8|fp16|bf16|half|local_?sgd|noop|spars|top_?k|sign|optim", re.IGNORECASE
)
BFLOAT16_EPSILON = 2.0**-7
STATE = "this step was not applied; earlier ones crossed the same link"


def is_lossy(comm_hook: str | None) -> bool:
    return bool(comm_hook and _LOSSY.search(comm_hook))


def tolerance(epsilon: float, world_size: int) -> float:
    """Return the error that rounding can make, as a share of the local gradients' size."""
    return 1e-3 + 4 * epsilon * world_size**0.5


def looks_odd(low: float, high: float, local: float) -> bool:
    """Return whether the norms suggest a wrong reduction. That only calls for an audit, as a hook may do it.

    Args:
        low: The smallest of the ranks' norms of the averaged gradients.
        high: The largest of those.
        local: The largest norm of the gradients that went into that reduction.
    """
    return high > 1.05 * local or high > 1.001 * low or high == 0 < local


def _unchanged(local: np.ndarray, reduced: np.ndarray, size: float) -> bool:
    # The tolerance allows for the two sketches being summed in different orders.
    return np.allclose(local, reduced, rtol=0, atol=1e-4 * size)


def wrong_ranks(local: np.ndarray, reduced: np.ndarray, size: float, allowed: float) -> list[int]:
    """Return the ranks whose reduced gradient is not the mean of the local ones.

    Each array has one row for each rank, and ``size`` is the usual magnitude of a local row's entries.
    """
    if not (np.isfinite(local).all() and np.isfinite(reduced).all()) or _unchanged(local, reduced, size):
        return []  # Non-finite values are left to the guard, and unchanged ones mean that DDP was told not to reduce.
    errors = np.sqrt(np.square(reduced - local.mean(axis=0, dtype=np.float64)).mean(axis=1))
    return np.flatnonzero(errors > allowed * size + 1e-30).tolist()


def judge_reduction(sketches: dict[int, tuple[np.ndarray, ...]], allowed: float) -> Incident | None:
    """Judge each rank's full sketches of its local and reduced gradient. No user code may have run between them.

    Each rank also gives the norm of the parts of its local sketch. Rounding errors go with that, even if those cancel.
    """
    local, reduced, norms = (np.array(part, dtype=np.float64) for part in zip(*sketches.values(), strict=True))
    size = np.sqrt(max(np.square(local).mean(), np.square(norms).mean() / max(local.shape[1], 1)))
    ranks = wrong_ranks(local, reduced, float(size), allowed)
    if not ranks:
        return None
    mean = local.mean(axis=0)
    ratios = np.linalg.norm(reduced, axis=1) / (np.linalg.norm(mean) + 1e-300)
    cosines = reduced @ mean / (np.linalg.norm(reduced, axis=1) * np.linalg.norm(mean) + 1e-300)
    ratio = ratios[ranks[0]]
    cosine = cosines[ranks[0]]
    arrived = "all zeros" if ratio == 0 else f"{ratio:.3g} times the size of their mean, at a cosine of {cosine:.2f}"
    reason = f"each rank's own gradients were sound, and the reduced ones were not: they are {arrived}"
    return Incident(
        "link_fault",
        "The all-reduce delivered wrong gradients",
        ranks,
        origin="reduction",
        cause="link",
        evidence=Evidence(reason=reason, state=STATE, remedy=LINK_REMEDY),
    )
