"""Draws ranks or layers against a true step axis. Where values share a cell, it shows the worst of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, Normalize, to_rgba

from lightning_nanwatch.records.incident import name_ranks
from lightning_nanwatch.reporting.drawing.figures import CARD, PLAIN, Frame, StepAxis, new_axes, png, shortened
from lightning_nanwatch.reporting.drawing.rank_distances import FAR, FULL, QUIET
from lightning_nanwatch.utils.medians import median

CALM = "#e8eff6"
RAISED = "#fdae4a"
HIGH = "#be141e"
LOW = "#1f5fa8"
NAN = "#c800c8"
INF = "#14143c"
_RANK_COLOURS = LinearSegmentedColormap.from_list(
    "ranks", [(0, CALM), (QUIET / FULL, CALM), (FAR / FULL, RAISED), (1, HIGH)]
)
_WIDEST = math.log(32)  # A layer's colour starts at a ratio of 2, and is full at 32.
_LAYER_COLOURS = LinearSegmentedColormap.from_list(
    "layers", [(0, LOW), (0.4, CALM), (0.6, CALM), (0.72, RAISED), (1, HIGH)]
)
_MOST_COLUMNS = 160
_MOST_ROWS = 64
_ROW_INCHES = 0.16


@dataclass(frozen=True)
class HeatMap:
    """``values[row, column]`` belongs to ``rows[row]`` and ``steps[column]``. It is masked where there is none."""

    title: str
    rows: Sequence[str]
    steps: np.ndarray
    values: np.ndarray
    is_of_layers: bool = False
    named: Sequence[int] = ()  # These rows have bold labels.
    finding: str = ""  # This says in words what stands out.


def of_ranks(
    title: str, distances: np.ndarray, steps: Sequence[int], ranks: Sequence[int], began: Sequence[tuple[int, int]] = ()
) -> HeatMap:
    """Make the map of ``departure``'s result.

    Args:
        began: ``(rank, step)`` wherever an incident began. A rank that only received the NaN at such a step, through
            synced BatchNorm or a gather, is not named for it.
    """
    raw = np.ma.filled(distances, 0.0)
    is_origin = np.zeros(raw.shape, bool)
    for rank, step in began:
        is_origin |= np.outer(np.equal(ranks, rank), np.equal(steps, step))
    raw = np.where(~np.isfinite(raw) & is_origin.any(axis=0) & ~is_origin, 0.0, raw)
    is_broken = ~np.isfinite(raw)
    first = np.where(is_broken.any(axis=1), is_broken.argmax(axis=1), len(steps)) if raw.size else np.zeros(len(raw))
    far = (~(raw < FAR)).sum(axis=1)
    rows = [row for row in np.lexsort((-far, first)).tolist() if far[row]]
    kinds = ["NaN" if np.isnan(raw[row]).any() else "Inf" if is_broken[row].any() else "far off" for row in rows[:2]]
    words = [f"rank {ranks[row]}: {kind}" for row, kind in zip(rows, kinds, strict=False)]
    finding = ", ".join(words) + f" and {len(rows) - 2} more" * (len(rows) > 2)
    if not rows and 0 < len(rows := np.flatnonzero(is_origin.any(axis=1)).tolist()) < len(ranks):
        finding = f"incidents name {name_ranks(ranks[row] for row in rows)}"
    return HeatMap(
        title, list(map(str, ranks)), np.array(steps), distances, named=rows[:2] if finding else (), finding=finding
    )


def of_layers(
    rank: int, layers: Sequence[str], steps: np.ndarray, own: np.ndarray, peers: np.ndarray | None, module: str | None
) -> HeatMap:
    """Make the map of one rank's gradient norms, as ``[layers, steps]``.

    Args:
        peers: The peers' median of each. Without it, a layer is held against its own median.
        module: An incident names this layer.
    """
    with np.errstate(all="ignore"):
        finite = np.ma.masked_invalid(own).filled(np.nan)
        usual = median(finite, axis=1)[:, None] if peers is None else np.ma.filled(peers, np.nan)
        ratios = np.log((finite + 1e-20) / (usual + 1e-20))
    is_broken = ~np.isfinite(np.ma.filled(own, 0.0))
    values = np.ma.array(np.where(is_broken, np.ma.getdata(own), ratios), mask=np.isnan(ratios) & ~is_broken)
    title = f"Rank {rank}'s gradients against {'their usual size' if peers is None else 'its peers'}"
    named = [row for row, name in enumerate(layers) if module and _overlap(name, module)]
    return HeatMap(title, layers, steps, values, True, named[:1], f"began in {module}" if module else "")


def _overlap(first: str, second: str) -> bool:
    return f"{first}.".startswith(f"{second}.") or f"{second}.".startswith(f"{first}.")


def _severities(heat_map: HeatMap) -> np.ndarray:
    """The values with NaN as the largest of all, Inf as the next, and 0 only where there is no value."""
    raw = np.ma.getdata(heat_map.values)
    bounded = np.clip(raw, -FULL, FULL)
    levels = np.select([np.isnan(raw), np.isinf(raw), bounded == 0], [FULL + 2, FULL + 1, 1e-9], bounded)
    return np.where(np.ma.getmaskarray(heat_map.values), 0.0, levels)


def _worst(levels: np.ndarray, starts: np.ndarray) -> np.ndarray:
    highest = np.maximum.reduceat(levels, starts)
    lowest = np.minimum.reduceat(levels, starts)
    return np.where(highest >= -lowest, highest, lowest)


def _colours(heat_map: HeatMap, levels: np.ndarray) -> np.ndarray:
    if heat_map.is_of_layers:
        colours: Any = _LAYER_COLOURS(Normalize(-_WIDEST, _WIDEST)(levels))
    else:
        colours = _RANK_COLOURS(levels / FULL)
    for level, colour in ((0, "white"), (FULL + 1, INF), (FULL + 2, NAN)):
        colours[levels == level] = to_rgba(colour)
    return colours


def draw(heat_map: HeatMap, frame: Frame, axis: StepAxis, inches: tuple[float, float] = (0.55, 5.0)) -> Axes:
    """``inches`` are the least and the most that the plot may be high."""
    count = len(heat_map.rows)
    height = min(max(count * _ROW_INCHES, inches[0]), inches[1], math.inf if heat_map.is_of_layers else 2.0)
    axes = new_axes(frame, height, axis)
    is_shown = (heat_map.steps >= axis.first) & (heat_map.steps <= axis.last)
    if count and is_shown.any():
        _paint(axes, heat_map, is_shown, axis)
    axes.set_ylim(max(count, 1) - 0.5, -0.5)
    stride = math.ceil(max(count, 1) * _ROW_INCHES * 0.9 / height)
    stride = stride if heat_map.is_of_layers else 1 << (stride - 1).bit_length()
    named = [row for index, row in enumerate(heat_map.named) if not index or abs(row - heat_map.named[0]) >= stride]
    rows = [row for row in range(0, count, stride) if all(abs(row - each) >= stride for each in named)] + named
    labels = [shortened(heat_map.rows[row], int(frame.left * 13.5)) for row in rows]
    axes.set_yticks(rows, labels, **PLAIN)
    for label in axes.get_yticklabels()[len(rows) - len(named) :]:
        label.set(fontweight="bold", color=HIGH)
    if not heat_map.is_of_layers:
        axes.set_ylabel("rank", fontsize=frame.text, labelpad=1, **PLAIN)
    return axes


def _paint(axes: Axes, heat_map: HeatMap, is_shown: np.ndarray, axis: StepAxis) -> None:
    """Each column of pixels shows the steps that fall into it, or else the nearest step that has values."""
    order = np.argsort(heat_map.steps[is_shown], kind="stable")
    steps = heat_map.steps[is_shown][order]
    levels = _severities(heat_map)[:, is_shown][:, order]
    rows = min(len(levels), _MOST_ROWS)
    levels = _worst(levels, np.arange(rows) * len(levels) // rows)
    width = math.ceil((axis.last - axis.first + 1) / _MOST_COLUMNS)
    filled, starts = np.unique((steps - steps[0]) // width, return_index=True)
    levels = _worst(levels.T, starts).T
    nearest = np.searchsorted((filled[1:] + filled[:-1]) / 2, np.arange(filled[-1] + 1))
    extent = (steps[0] - 0.5, steps[0] - 0.5 + len(nearest) * width, len(heat_map.rows) - 0.5, -0.5)
    axes.imshow(_colours(heat_map, levels[:, nearest]), extent=extent, aspect="auto", interpolation="none")
    axes.set_xlim(*axis.limits)
    if 1 < len(heat_map.rows) <= 32:
        axes.hlines(np.arange(len(heat_map.rows) - 1) + 0.5, *axis.limits, "white", linewidth=0.6)


def key_of(heat_map: HeatMap) -> dict[str, str]:
    """The meaning of each colour."""
    if heat_map.is_of_layers:
        return {"smaller": LOW, "within 2 x": CALM, "larger": HIGH, "NaN": NAN, "Inf": INF}
    return {"like its peers": CALM, "far off": HIGH, "NaN": NAN, "Inf": INF}


def card(heat_map: HeatMap, axis: StepAxis) -> bytes:
    """Draw a map with its title and its key, as a PNG for TensorBoard."""
    longest = max(map(len, heat_map.rows), default=1)
    frame = CARD._replace(left=min(max(CARD.left, (0.2 if heat_map.is_of_layers else 0.36) + longest / 13), 1.5))
    axes = draw(heat_map, frame, axis, inches=(1.2, 1.6))
    figure: Any = axes.figure
    height = figure.get_figheight()

    def write(x: float, y: float, text: str, **style: Any) -> None:
        figure.text(x / frame.width, y / height, text, fontsize=frame.text, **PLAIN | style)

    write(0.06, height - 0.18, shortened(heat_map.title, 52))
    write(
        0.06,
        height - 0.38,
        shortened(heat_map.finding or "nothing stands out" * (not heat_map.is_of_layers), 44),
        fontweight="bold",
    )
    write(0.06, frame.bottom - 0.19, "step")
    x = 0.06
    for meaning, colour in key_of(heat_map).items():
        write(x, 0.12, "■", color=colour)
        write(x + 0.14, 0.12, meaning)
        x += 0.3 + 0.066 * len(meaning)
    return png(axes)
