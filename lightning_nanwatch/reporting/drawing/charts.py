"""Draws the page's line charts, and turns figures into SVG for it. Their size does not grow with the run."""

import io
import re
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from lightning_nanwatch.reporting.drawing.figures import PAGE, StepAxis, new_axes
from lightning_nanwatch.reporting.event_reader import Curve
from lightning_nanwatch.reporting.saved_runs import SHARED_RUN

_COLOURS = ("#1f6fb4", "#e07b00", "#2a9d55", "#c62828", "#6d4c9f", "#8c564b", "#0097a7", "#8a8a00")
_BANDS = {"band_min": "#b4bac4", "band_median": "#4a5260", "band_max": "#b4bac4", SHARED_RUN: "#4a5260"}
_MOST_POINTS = 2000  # A chart with more than this is drawn as pixels.
_MOST_CROSSES = 40


def colours_for(runs: list[str]) -> dict[str, str]:
    """The runs to draw and their colours: the bands, and as many of the first ranks as can be told apart."""
    ranks = [name for name in runs if name not in _BANDS]
    return {name: _BANDS[name] for name in _BANDS if name in runs} | dict(zip(ranks, _COLOURS, strict=False))


def within(curves: dict[str, Curve], axis: StepAxis) -> dict[str, Curve]:
    """The parts of these curves that lie on the axis."""
    masks = {name: (steps >= axis.first) & (steps <= axis.last) for name, (steps, _) in curves.items()}
    return {name: (curves[name][0][mask], curves[name][1][mask]) for name, mask in masks.items() if mask.any()}


def nonfinite_points(curves: dict[str, Curve]) -> list[str]:
    """Name the first NaN or Inf of each curve."""
    firsts = {
        name: (steps[bad][0], values[bad][0])
        for name, (steps, values) in curves.items()
        if (bad := ~np.isfinite(values)).any()
    }
    return [
        f"{name.replace('_', ' ')}: {'NaN' if np.isnan(value) else 'Inf'} at step {step}"
        for name, (step, value) in firsts.items()
    ]


def draw(curves: dict[str, Curve], colours: dict[str, str], axis: StepAxis, height: float) -> Axes:
    axes = new_axes(PAGE, height, axis)
    drawn = {name: curves[name] for name in colours if name in curves}
    is_dense = sum(len(steps) for steps, _ in drawn.values()) > _MOST_POINTS
    for name, (steps, values) in drawn.items():
        good = np.isfinite(values)
        marker = "." if good.sum() <= 48 else ""
        axes.plot(steps[good], values[good], color=colours[name], linewidth=1.1, marker=marker, rasterized=is_dense)
        if len(bad := steps[~good][:_MOST_CROSSES]):
            axes.plot(bad, [0.95] * len(bad), "x", color=colours[name], transform=axes.get_xaxis_transform())
    finite = np.concatenate([[], *(values[np.isfinite(values)] for _, values in drawn.values())])
    if finite.size and finite.min() > 0 and finite.max() > 50 * finite.min():
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(numticks=5))
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(4))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.5g}"))
    axes.grid(axis="y", color="#e9ecf0")
    axes.set_xlim(*axis.limits)
    return axes


def svg(axes: Axes) -> str:
    """An element for an HTML page. Its text stays text, which matplotlib escapes."""
    figure: Any = axes.figure
    buffer = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "nanwatch"}):
        figure.savefig(buffer, format="svg", dpi=130, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    document = buffer.getvalue()
    element = re.sub(r' xmlns(:xlink)?="[^"]*"', "", document[document.index("<svg") :], count=2)  # HTML needs none.
    return re.sub(r"\s*\n\s*", " ", element)
