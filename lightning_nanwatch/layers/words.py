"""Words what the layers' histories show."""

import numpy as np

from lightning_nanwatch.layers.departure import Departure, climb_began
from lightning_nanwatch.layers.history import GRADIENT, INPUT, OUTPUT, PEAK, TOTALS, WEIGHTS, History

FLOAT16_MAX = 65504.0
_QUANTITIES = {
    OUTPUT: "the output of {} has a size of",
    WEIGHTS: "the weights of {} have a norm of",
    GRADIENT: "the gradient of {} has a norm of",
}
_GROUNDS = {
    OUTPUT: "It is the first layer that is off",
    WEIGHTS: "Its weights have grown the most",
    GRADIENT: "Only the gradients show this, so the fault may lie in a layer beside it",
}


def of_departure(found: Departure) -> str:
    usual = "on its peers" if found.usual_at is None else f"at step {found.usual_at}"
    name = f"layer {found.name}" if found.name[0].isdigit() else found.name
    size = f"{found.size:.3g}" if np.isfinite(found.size) else "over 1e+16"
    figures = f"{_QUANTITIES[found.signal].format(name)} {size} at step {found.step}"
    since = f"at step {found.onset} already, when it was first measured"
    since = f"It was off {since}" if found.is_from_start else f"It began at about step {found.onset}"
    grounds = _GROUNDS[found.signal]
    if found.input_ratio is not None:
        grounds = f"The model's input is {found.input_ratio:.3g} times the usual size too, so look at the data first"
    return f"{figures}, against {found.usual:.3g} {usual}. {since}. {grounds}"


def of_weights(found: Departure) -> str:
    growth = f"from {found.usual:.3g} at step {found.usual_at} to {found.size:.3g} at step {found.step}"
    return f"the updates have blown up the weights: the norm of those of {found.name} has gone {growth}"


def of_climb(history: History) -> str | None:
    """The loss at a few steps from before its climb to the end, if it has climbed tenfold."""
    with np.errstate(all="ignore"):
        began = climb_began(history)
    if began is None:
        return None
    totals = history.grid(TOTALS)
    first = max(int(np.searchsorted(totals.steps, began)) - 1, 0)
    rows = [row for row in range(first, len(totals.steps)) if np.isfinite(totals.values[row, 0])]
    if abs(totals.values[rows[-1], 0]) <= 10 * abs(totals.values[rows[0], 0]):
        return None
    shown = [rows[each] for each in np.unique(np.linspace(0, len(rows) - 1, 4).round().astype(int))]
    return "the loss was " + ", ".join(f"{totals.values[row, 0]:.3g} at step {totals.steps[row]}" for row in shown)


def of_float16(history: History, is_wanted: bool) -> str | None:
    """How close the largest float16 output came to overflow. Unless it ``is_wanted``, only a close one is worded."""
    peaks = history.grid(PEAK)
    values = np.where(np.isfinite(peaks.values), peaks.values, 0.0)
    values[:, [name == INPUT for name in peaks.names]] = 0
    values[:, (values >= FLOAT16_MAX).all(axis=0)] = 0  # A mask is filled with the largest value by design.
    if not values[-1:].any():
        return None
    column = int(values[-1].argmax())
    series = values[:, column]
    share = series[-1] / FLOAT16_MAX
    if not is_wanted and share < 1 / 16:
        return None
    percent = f"{share:.0%}" if share >= 0.01 else "under 1%"
    words = f"the output of {peaks.names[column]} reached {series[-1]:,.0f}"
    words += f" when it was last measured, at step {peaks.steps[-1]}"
    words += f". That is {percent} of the {FLOAT16_MAX:,.0f} at which float16 overflows"
    if len(lower := np.flatnonzero((series > 0) & (series < series[-1] / 10))):
        words += f". It was {series[lower[-1]]:,.3g} at step {peaks.steps[lower[-1]]}"
    return words
