"""Computes how far each rank is from its peers at each step, for the heat map."""

import numpy as np

from lightning_nanwatch.utils.medians import median

#: In units of the usual noise: colour starts at QUIET, a rank is named from FAR, and colour is full at FULL.
QUIET = 5.0
FAR = 8.0
FULL = 16.0

_BLOCK = 32  # The noise is assumed to be steady over this many steps.


def departure(values: np.ndarray, centre: np.ndarray | None = None, suspect: int | None = None) -> np.ndarray:
    """How far each rank is from its peers at each step, in units of the step-to-step noise around that step.

    Healthy ranks stay near or below ``QUIET``. NaN stays NaN, either infinity becomes +Inf, and masked stays masked.
    Two ranks have no majority, so their gap goes to the ``suspect``. Without one it goes to the higher rank, unless it
    opened with a drop of the lower one.

    Args:
        values: ``[ranks, steps]``; a masked array where ranks lack some steps.
        centre: The median of all ranks at each step, if ``values`` holds only some of them.
        suspect: The row of the only rank that incidents name.

    >>> values = np.ones((2, 6))
    >>> values[1, 4] = 50
    >>> np.argwhere(departure(values) > FAR).tolist()
    [[1, 4]]
    """
    raw = np.ma.getdata(values).astype(float)
    absent = np.ma.getmaskarray(values)
    usable = np.isfinite(raw) & ~absent
    scores = np.zeros(raw.shape)
    if usable.any():
        with np.errstate(all="ignore"):
            scores = np.nan_to_num(_scores(np.where(usable, raw, np.nan), centre, suspect), nan=0.0)
    scores = np.where(np.isfinite(raw), scores, np.abs(raw))
    return np.ma.array(scores, mask=absent) if np.ma.isMaskedArray(values) else scores


def _scores(values: np.ndarray, centre: np.ndarray | None, suspect: int | None) -> np.ndarray:
    typical = median(np.abs(values).ravel()) or 1.0
    floor = 1e-3 * typical
    if np.nanmin(values) >= 0:  # Use logs, since a non-negative loss has skewed noise in proportion to its size.
        values = np.log(values + 0.1 * typical)
        floor = 1e-2
        centre = None if centre is None else np.log(centre + 0.1 * typical)
    pair = centre is None and len(values) == 2
    gaps = values - (values[::-1] if pair else median(values, axis=0) if centre is None else centre)
    for block in np.array_split(np.arange(values.shape[1]), max(1, values.shape[1] // _BLOCK)):
        nearby = values[:, max(0, block[0] - _BLOCK // 2) : block[-1] + 1 + _BLOCK // 2]
        jitter = median(np.abs(np.diff(nearby)), axis=1) if nearby.shape[1] > 1 else np.full(len(values), np.nan)
        if np.isnan(jitter).all():  # With a single step, only the scatter across ranks is known.
            jitter = np.abs(gaps[:, block]).ravel()
        noise = np.fmax(1.8 * np.fmin.reduce(jitter) if pair else 1.1 * median(jitter), floor)
        own = gaps[:, block] / noise
        # A gap that lasts counts for more than the same gap at one step.
        lasting = np.abs(median(own, axis=1))[:, None] * 2.5 * min(1.0, len(block) / _BLOCK)
        gaps[:, block] = np.fmax(np.abs(own), np.minimum(2.5 * np.abs(own), lasting))
    if pair and suspect is not None:
        gaps[1 - suspect] = 0.0
        return gaps
    return np.where(_departed(values, gaps[0] > QUIET), gaps, 0.0) if pair else gaps


def _departed(pair: np.ndarray, apart: np.ndarray) -> np.ndarray:
    steps = np.arange(pair.shape[1])
    agreed = np.maximum.accumulate(np.where(apart, 0, steps))  # The last step at which the two agreed.
    parted = np.minimum(agreed + 1, steps)
    high = pair.max(axis=0)
    low = pair.min(axis=0)
    dropped = apart & (low[agreed] - low[parted] > (high[parted] - low[parted]) / 2)
    return pair == np.where(dropped, low, high)
