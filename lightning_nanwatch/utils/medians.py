"""A median that ignores NaN. NumPy's own warns, and a warning cannot be filtered safely beside the user's threads."""

from typing import Any

import numpy as np


def median(values: Any, axis: int = 0) -> Any:
    """It is NaN where there is no other value.

    >>> median([[1, np.nan], [3, np.nan], [np.nan, np.nan]]).tolist()
    [2.0, nan]
    """
    ordered = np.sort(np.moveaxis(np.asarray(values, float), axis, -1))
    if not ordered.shape[-1]:
        return np.full(ordered.shape[:-1], np.nan)
    count = (~np.isnan(ordered)).sum(axis=-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        return (np.take_along_axis(ordered, (count - 1) // 2, -1) + np.take_along_axis(ordered, count // 2, -1))[
            ..., 0
        ] / 2
