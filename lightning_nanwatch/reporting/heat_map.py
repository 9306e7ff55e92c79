"""Computes and draws the heat map, which shows how far each rank is from its peers at each step."""

import io
import warnings
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

#: In units of the usual noise: colour starts at QUIET, a rank is named from FAR, and colour is full at FULL.
QUIET = 4.0
FAR = 8.0
FULL = 16.0

_BLOCK = 32  # The noise is assumed to be steady over this many steps.
_SIZE = (900, 400)
_LEFT = 70
_TOP = 44
_WIDTH = 660
_HEIGHT = 264
_MIN_CELL_PIXELS = 4
_RAMP = np.array([(232, 239, 246), (253, 174, 74), (190, 20, 30)])
_NAN = (200, 0, 200)
_INF = (20, 20, 60)
_ABSENT = (255, 255, 255)
_INK = (30, 35, 45)


def departure(values: np.ndarray, centre: np.ndarray | None = None) -> np.ndarray:
    """How far each rank is from its peers at each step, in units of the step-to-step noise around that step.

    Healthy ranks stay near or below ``QUIET``. NaN stays NaN, either infinity becomes +Inf, and masked stays masked.
    Two ranks have no majority, so their gap goes to the higher one, unless it opened with a drop of the lower one.

    Args:
        values: ``[ranks, steps]``; a masked array where ranks lack some steps.
        centre: The median of all ranks at each step, if ``values`` holds only some of them.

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
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore", RuntimeWarning)  # At some steps no rank may be finite.
            scores = np.nan_to_num(_scores(np.where(usable, raw, np.nan), centre), nan=0.0)
    scores = np.where(np.isfinite(raw), scores, np.abs(raw))
    return np.ma.array(scores, mask=absent) if np.ma.isMaskedArray(values) else scores


def _scores(values: np.ndarray, centre: np.ndarray | None) -> np.ndarray:
    typical = np.nanmedian(np.abs(values)) or 1.0
    floor = 1e-3 * typical
    if np.nanmin(values) >= 0:  # Use logs, since a non-negative loss has skewed noise in proportion to its size.
        values = np.log(values + 0.1 * typical)
        floor = 1e-2
        centre = None if centre is None else np.log(centre + 0.1 * typical)
    pair = centre is None and len(values) == 2
    gaps = values - (values[::-1] if pair else np.nanmedian(values, axis=0) if centre is None else centre)
    for block in np.array_split(np.arange(values.shape[1]), max(1, values.shape[1] // _BLOCK)):
        nearby = values[:, max(0, block[0] - _BLOCK // 2) : block[-1] + 1 + _BLOCK // 2]
        jitter = _median(np.abs(np.diff(nearby))) if nearby.shape[1] > 1 else np.full(len(values), np.nan)
        if np.isnan(jitter).all():  # With a single step, only the scatter across ranks is known.
            jitter = np.abs(gaps[:, block]).ravel()
        noise = np.fmax(1.8 * np.nanmin(jitter) if pair else 1.1 * np.nanmedian(jitter), floor)
        own = gaps[:, block] / noise
        # A gap that lasts counts for more than the same gap at one step.
        lasting = np.abs(_median(own))[:, None] * 2.5 * min(1.0, len(block) / _BLOCK)
        gaps[:, block] = np.fmax(np.abs(own), np.minimum(2.5 * np.abs(own), lasting))
    return np.where(_departed(values, gaps[0] > QUIET), gaps, 0.0) if pair else gaps


def _median(rows: np.ndarray) -> np.ndarray:
    """Each row's median, ignoring NaN. This is many times faster than ``np.nanmedian`` on short rows."""
    ordered = np.sort(rows)
    count = (~np.isnan(rows)).sum(axis=1)
    index = np.arange(len(rows))
    return (ordered[index, (count - 1) // 2] + ordered[index, count // 2]) / 2


def _departed(pair: np.ndarray, apart: np.ndarray) -> np.ndarray:
    steps = np.arange(pair.shape[1])
    agreed = np.maximum.accumulate(np.where(apart, 0, steps))  # The last step at which the two agreed.
    parted = np.minimum(agreed + 1, steps)
    high = pair.max(axis=0)
    low = pair.min(axis=0)
    dropped = apart & (low[agreed] - low[parted] > (high[parted] - low[parted]) / 2)
    return pair == np.where(dropped, low, high)


def draw(
    departures: np.ndarray,
    steps: Sequence[int],
    title: str,
    ranks: Sequence[int] | None = None,
    began: Sequence[tuple[int, int]] = (),
) -> bytes:
    """A 900 x 400 PNG of ``departure``'s result. Where ranks or steps share a cell, it shows the worst of them.

    Args:
        departures: ``[ranks, steps]``.
        steps: The step of each column.
        title: Written above the map.
        ranks: The rank of each row, if they are not 0, 1, 2 and so on.
        began: ``(rank, step)`` wherever an incident is known to have begun. These cells are ringed, and a rank that
            only received the NaN at such a step, through synced BatchNorm or a gather, is not named for it.
    """
    image = Image.new("RGB", _SIZE, "white")
    pen = ImageDraw.Draw(image)
    _write(pen, (_LEFT, 22), " ".join(title.split()), "lm", size=16)
    if departures.size:
        levels = _levels(departures)
        names = list(range(len(levels)) if ranks is None else ranks)
        cells = _pool(_pool(levels, _HEIGHT // _MIN_CELL_PIXELS).T, _WIDTH // _MIN_CELL_PIXELS).T
        image.paste(Image.fromarray(_colours(cells)).resize((_WIDTH, _HEIGHT), Image.Resampling.NEAREST), (_LEFT, _TOP))
        _axes(pen, names, steps)
        origins = np.zeros(levels.shape, dtype=bool)
        rows = {rank: i for i, rank in enumerate(names)}
        columns = {step: i for i, step in enumerate(steps)}
        for rank, step in began:
            if rank in rows and step in columns:
                origins[rows[rank], columns[step]] = True
        for row, column in np.argwhere(origins).tolist():
            _ring(pen, _LEFT + (column + 0.5) * _WIDTH / len(steps), _row_middle(row, len(names)))
        caught = (levels > FULL) & origins.any(axis=0) & ~origins
        _name_worst(pen, np.where(caught, 0, levels), names)
    _legend(pen)
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def _levels(departures: np.ndarray) -> np.ndarray:
    """Map departures to display priorities: -1 for absent, then 0 to FULL, then Inf, and NaN highest."""
    raw = np.ma.getdata(departures)
    levels = np.select([np.isnan(raw), np.isinf(raw)], [FULL + 2, FULL + 1], np.minimum(np.abs(raw), FULL))
    return np.where(np.ma.getmaskarray(departures), -1, levels)


def _pool(levels: np.ndarray, most: int) -> np.ndarray:
    count = min(most, len(levels))
    return np.maximum.reduceat(levels, np.arange(count) * len(levels) // count)


def _colours(levels: np.ndarray) -> np.ndarray:
    colours = np.stack([np.interp(levels, [QUIET, FAR, FULL], channel) for channel in _RAMP.T], axis=-1)
    for level, colour in ((-1, _ABSENT), (FULL + 1, _INF), (FULL + 2, _NAN)):
        colours[levels == level] = colour
    return colours.astype(np.uint8)


def _write(pen: ImageDraw.ImageDraw, at: tuple[float, float], text: str, anchor: str, size: int = 13) -> None:
    pen.text(at, text, fill=_INK, font=ImageFont.load_default(size), anchor=anchor)


def _ring(pen: ImageDraw.ImageDraw, x: float, y: float) -> None:
    pen.ellipse((x - 7, y - 7, x + 7, y + 7), fill="white", outline=_INK, width=3)


def _ticks(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def _row_middle(row: int, rows: int) -> float:
    return _TOP + (row + 0.5) * _HEIGHT / rows


def _axes(pen: ImageDraw.ImageDraw, ranks: list[int], steps: Sequence[int]) -> None:
    bottom = _TOP + _HEIGHT
    for row in range(1, len(ranks) if len(ranks) <= 16 else 0):
        y = _TOP + row * _HEIGHT / len(ranks)
        pen.line((_LEFT, y, _LEFT + _WIDTH, y), fill="white")
    pen.rectangle((_LEFT - 1, _TOP - 1, _LEFT + _WIDTH, bottom), outline=(150, 158, 170))
    for row in _ticks(len(ranks), 16 if len(ranks) <= 16 else 9):
        _write(pen, (_LEFT - 7, _row_middle(row, len(ranks))), str(ranks[row]), "rm")
    for column in _ticks(len(steps), 7):
        x = _LEFT + (column + 0.5) * _WIDTH / len(steps)
        pen.line((x, bottom, x, bottom + 4), fill=_INK)
        _write(pen, (x, bottom + 14), str(steps[column]), "mm")
    _write(pen, (_LEFT - 7, _TOP - 14), "rank", "rm")
    _write(pen, (_LEFT + _WIDTH / 2, bottom + 32), "step", "mm")


def _name_worst(pen: ImageDraw.ImageDraw, levels: np.ndarray, ranks: list[int]) -> None:
    """Label up to six rows. Those that turned non-finite first take priority, and then the farthest."""
    broken = levels > FULL
    peaks = levels.max(axis=1)
    first = np.where(broken.any(axis=1), broken.argmax(axis=1), levels.shape[1])
    order = np.lexsort((-np.where(levels >= FAR, levels, 0).sum(axis=1), first))
    flagged = [row for row in order if peaks[row] >= FAR]
    rows = sorted(flagged[:6])
    edge = _LEFT + _WIDTH
    y = 0.0
    for place, row in enumerate(rows):
        middle = _row_middle(row, len(ranks))
        y = min(max(middle, y + 17), _TOP + _HEIGHT - 17 * (len(rows) - 1 - place))
        what = {FULL + 2: "NaN", FULL + 1: "Inf"}.get(peaks[row], "far off")
        pen.line((edge + 2, middle, edge + 18, y), fill=_INK, width=2)
        _write(pen, (edge + 22, y), f"rank {ranks[row]}: {what}", "lm", size=15)
    if len(flagged) > len(rows):
        _write(pen, (edge + 22, _TOP + _HEIGHT + 32), f"and {len(flagged) - len(rows)} more", "lm")
    if not flagged:
        _write(pen, (edge + 12, _TOP + _HEIGHT / 2), "no rank stands out", "lm")


def _legend(pen: ImageDraw.ImageDraw) -> None:
    entries = {
        0: "like its peers",
        FAR: f"{FAR:g} x the usual noise away",
        FULL: f"{FULL:g} x or more",
        FULL + 2: "NaN",
        FULL + 1: "Inf",
        -1: "no value",
    }
    x = float(_LEFT)
    for colour, label in zip(_colours(np.array(list(entries))).tolist(), entries.values(), strict=True):
        pen.rectangle((x, 366, x + 14, 380), fill=tuple(colour), outline=(150, 158, 170))
        _write(pen, (x + 20, 373), label, "lm")
        x += 44 + pen.textlength(label, ImageFont.load_default(13))
    _ring(pen, x + 7, 373)
    _write(pen, (x + 20, 373), "an incident began", "lm")
