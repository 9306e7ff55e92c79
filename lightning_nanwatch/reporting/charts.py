"""Computes a line chart that the page's template writes as SVG. Its size does not grow with the run."""

import math
from dataclasses import dataclass

import numpy as np

from lightning_nanwatch.reporting.event_reader import Curve

LEFT = 56
RIGHT = 436
TOP = 22
BOTTOM = 190
_COLUMNS = 190
_COLOURS = ("#1f6fb4", "#e07b00", "#2a9d55", "#c62828", "#6d4c9f", "#8c564b", "#0097a7", "#8a8a00")
_BANDS = {"band_min": "#b4bac4", "band_median": "#4a5260", "band_max": "#b4bac4"}


@dataclass(frozen=True)
class Line:
    name: str
    colour: str
    path: str
    marks: list[tuple[int, str]]  # The x position and the label of each non-finite point.


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    x_ticks: list[tuple[int, str]]
    y_ticks: list[tuple[int, str]]
    logarithmic: bool


def colours_for(runs: list[str]) -> dict[str, str]:
    """The runs to draw and their colours: the bands, and as many of the first ranks as can be told apart."""
    ranks = [name for name in runs if name not in _BANDS]
    return {name: _BANDS[name] for name in _BANDS if name in runs} | dict(zip(ranks, _COLOURS, strict=False))


def chart(title: str, curves: dict[str, Curve], colours: dict[str, str]) -> Chart:
    drawn = {name: curves[name] for name in colours if name in curves}
    first = min(steps[0] for steps, _ in curves.values())
    last = max(steps[-1] for steps, _ in curves.values())
    finite = np.concatenate([values[np.isfinite(values)] for _, values in (drawn or curves).values()])
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 1.0)
    logarithmic = bool(low > 0 and high > 1000 * low)
    if high == low:
        low = low - (abs(low) or 1) / 2
        high = high + (abs(high) or 1) / 2
    scale = np.log10 if logarithmic else np.asarray

    def x_of(steps: np.ndarray) -> np.ndarray:
        share = (steps - first) / (last - first) if last > first else np.full(len(steps), 0.5)
        return LEFT + (share * _COLUMNS).round().astype(int) * (RIGHT - LEFT) // _COLUMNS

    def y_of(values: np.ndarray) -> np.ndarray:
        share = (scale(values) - scale(low)) / (scale(high) - scale(low))
        return (BOTTOM - share * (BOTTOM - TOP)).round().astype(int)

    lines = []
    for name, (steps, values) in drawn.items():
        x = x_of(steps)
        good = np.isfinite(values)
        places, index = np.unique(x[~good], return_index=True)
        marks = [
            (int(place), f"{'NaN' if math.isnan(value) else 'Inf'} at step {step}")
            for place, step, value in zip(places, steps[~good][index], values[~good][index], strict=True)
        ]
        marks = marks[:: max(1, math.ceil(len(marks) / 40))]
        lines.append(Line(name.replace("_", " "), colours[name], _path(x[good], y_of(values[good])), marks))
    x_values = np.unique(np.linspace(first, last, 5).round().astype(int))
    y_values = np.geomspace(low, high, 4) if logarithmic else np.linspace(low, high, 4)
    x_ticks = [(int(x), str(step)) for x, step in zip(x_of(x_values), x_values, strict=True)]
    y_ticks = [(int(y), f"{value:.3g}") for y, value in zip(y_of(y_values), y_values, strict=True)]
    return Chart(title, lines, x_ticks, y_ticks, logarithmic)


def _path(x: np.ndarray, y: np.ndarray) -> str:
    """Build an SVG path. Steps that share a column are drawn as their lowest and highest, so no spike is lost."""
    if not len(x):
        return ""
    columns, starts = np.unique(x, return_index=True)
    extremes = zip(columns, np.maximum.reduceat(y, starts), np.minimum.reduceat(y, starts), strict=True)
    return "M" + "L".join(f"{at} {low}" + (f"V{high}" if high != low else "") for at, low, high in extremes) + "h.1"
