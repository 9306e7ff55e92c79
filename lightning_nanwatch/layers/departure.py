"""Judges from the ranks' histories which layer first left its peers or its own past, and since when.

Outputs give the best answer, because a fault spreads from one layer to all that run after it. So the first module that
is off is where it began. Without outputs, weights show a layer that an optimizer has blown up. Gradients spread both
ways, and so name a layer only if it stands out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lightning_nanwatch.layers.blocks import common_module
from lightning_nanwatch.layers.history import GRADIENT, INPUT, OUTPUT, TOTALS, WEIGHTS, Grid, History
from lightning_nanwatch.utils.medians import median

_TINY = 1e-20
_HUGE = 1e30
_RECENT = 8  # A reading stands for the present if it is at most this many steps old.
_YOUNG = 16  # Healthy layers grow quickly in this many first steps.


@dataclass(frozen=True)
class Departure:
    """At ``step``, the ``signal`` of ``name`` was ``size``. The usual value is the peers', or that at ``usual_at``."""

    signal: str
    name: str
    module: str | None
    step: int
    size: float
    usual: float
    onset: int
    usual_at: int | None = None
    is_from_start: bool = False  # It was already off when it was first measured.
    input_ratio: float | None = None  # The model's input was off too, by this factor.


def _log(values: np.ndarray) -> np.ndarray:
    return np.log(np.clip(np.abs(values), _TINY, _HUGE))


def _start_of_run(is_off: np.ndarray) -> int:
    """The index at which the final run of True begins.

    >>> _start_of_run(np.array([True, False, True, True]))
    2
    """
    return int(np.flatnonzero(~is_off)[-1]) + 1 if not is_off.all() else 0


def _noise(series: np.ndarray) -> np.ndarray:
    """The scatter of each column from one reading to the next, which a lasting fault does not inflate."""
    return np.nan_to_num(median(np.abs(np.diff(series, axis=0)), axis=0)) if len(series) > 2 else series[0] * 0


def climb_began(history: History) -> int | None:
    """The step since which the loss or the gradient norm has been well above its earlier level, if it is now."""
    totals = history.grid(TOTALS)
    is_finite = np.isfinite(totals.values).all(axis=1)
    steps = totals.steps[is_finite]
    sizes = _log(totals.values[is_finite])
    if len(steps) < 2:
        return None
    earlier = sizes[-64:][: min(len(steps), 64) // 2]
    is_high = sizes > np.median(earlier, axis=0) + np.maximum(math.log(1.5), 2 * _noise(earlier))
    start = min(map(_start_of_run, is_high.T))
    return int(steps[start]) if start < len(steps) else None


def from_peers(own: History, peers: Sequence[History]) -> Departure | None:
    if not peers or (latest := own.latest(TOTALS)) is None:
        return None
    with np.errstate(all="ignore"):
        outputs, usual = _beside_peers(own, peers, OUTPUT)
        is_recent = outputs.steps > latest[0] - _RECENT
        for count in range(min(is_recent.sum(), 3), 0, -1):  # A sudden fault may be in the last readings only.
            if found := _output_from_peers(own, peers, outputs, usual, count):
                return found
        return _gradient_from_peers(own, peers, knows_outputs=bool(is_recent.any()))


def _beside_peers(own: History, peers: Sequence[History], signal: str) -> tuple[Grid, np.ndarray]:
    """This rank's readings at the steps at which a peer has any, and the peers' median of each."""
    grid = own.grid(signal)
    usual = median([each.grid(signal, grid).values for each in peers], axis=0).reshape(grid.values.shape)
    is_shared = ~np.isnan(usual * grid.values).all(axis=1)
    return Grid(grid.steps[is_shared], grid.names, grid.values[is_shared]), usual[is_shared]


def _lasting(gaps: np.ndarray) -> np.ndarray:
    """Each column's smallest gap, or 0 unless all of its gaps have one sign."""
    return np.nan_to_num(np.abs(gaps).min(axis=0) * (np.abs(np.sign(gaps).sum(axis=0)) == len(gaps)))


def _output_from_peers(
    own: History, peers: Sequence[History], outputs: Grid, usual: np.ndarray, recent: int
) -> Departure | None:
    gaps = _log(outputs.values) - _log(usual)
    past = gaps[:-recent]
    noise = _noise(gaps[: max(3, len(past) // 2)]) if len(past) > 2 else np.full(gaps.shape[1], 0.1)
    # A gap that was always there may be by design, so one that has opened since comes first.
    offsets = [np.nan_to_num(median(past[:3], axis=0))] if len(past) else []
    for offset in [*offsets, 0.0]:
        change = gaps - offset
        lasting = np.minimum(_lasting(change[-recent:]), _lasting(gaps[-recent:]))
        least = max(math.log(1.25 if recent > 1 else 2), min(lasting.max() / 4, math.log(2)))
        is_off = lasting > np.maximum(least, 4 * noise)
        if not (columns := [each for each in np.flatnonzero(is_off).tolist() if outputs.names[each] != INPUT]):
            continue
        column = columns[0]
        name = outputs.names[column]
        toward = change[:, column] * np.sign(change[-1, column])
        start = min(_start_of_run(toward > max(math.log(1.1), 3 * noise[column])), len(gaps) - 1)
        calm_at = int(outputs.steps[start - 1]) if start else None
        has_odd_input = outputs.names[0] == INPUT and is_off[0]
        return Departure(
            OUTPUT,
            name,
            name,
            int(outputs.steps[-1]),
            outputs.values[-1, column],
            usual[-1, column],
            _parted_at(own, peers, name, calm_at, int(outputs.steps[start])),
            is_from_start=calm_at is None,
            input_ratio=math.exp(gaps[-1, 0]) if has_odd_input else None,
        )
    return None


def _parted_at(own: History, peers: Sequence[History], module: str, calm_at: int | None, off_at: int) -> int:
    """Outputs are read now and then. The gradients of every step narrow down when between two readings it began."""
    gradients, usual = _beside_peers(own, peers, GRADIENT)
    is_before = gradients.steps <= off_at
    if calm_at is None or not is_before.any():
        return off_at
    gaps = (_log(gradients.values) - _log(usual))[is_before]
    near = [each for each, name in enumerate(gradients.names) if f"{name}.".startswith(f"{module}.")]
    series = median(gaps[:, near] if near else gaps, axis=1)
    start = _start_of_run(series * np.sign(series[-1]) > _noise(series))
    return off_at if start == len(series) else max(int(gradients.steps[start]), calm_at + 1)


def _gradient_from_peers(own: History, peers: Sequence[History], knows_outputs: bool) -> Departure | None:
    gradients, usual = _beside_peers(own, peers, GRADIENT)
    if len(gradients.steps) < 3 or len(gradients.names) < 2:
        return None
    gaps = _log(gradients.values) - _log(usual)
    is_off = _lasting(gaps[-3:]) > math.log(1.4)
    widths = np.abs(np.nan_to_num(gaps[-3:].mean(axis=0))) * is_off
    leaders = np.flatnonzero(widths >= widths.max() - math.log(3 if knows_outputs else 1.3)).tolist()
    if widths.max() < math.log(2) or len(leaders) == len(widths):
        return None
    # A fault in a backward pass reaches all earlier layers, and none of the later ones.
    last = int(np.flatnonzero(widths >= widths.max() / 2)[-1])
    if last + 1 < len(widths) and not is_off[last + 1 :].any() and not np.isnan(gaps[-1, last + 1 :]).all():
        leaders = [last]
    if len(leaders) > 1 and common_module([gradients.names[each] for each in leaders]) is None:
        return None
    column = max(leaders, key=widths.__getitem__)
    series = gaps[:, column] * np.sign(gaps[-1, column])
    start = min(_start_of_run(series > max(math.log(1.2), _noise(series))), len(series) - 1)
    return Departure(
        GRADIENT,
        gradients.names[column],
        common_module([gradients.names[each] for each in leaders]),
        int(gradients.steps[-1]),
        gradients.values[-1, column],
        usual[-1, column],
        int(gradients.steps[start]),
        is_from_start=start == 0,
    )


def has_peer_moved(own: History, peer: History) -> bool:
    """Two ranks have no majority. Return whether it is the peer that has left its past where they part."""
    found = from_peers(own, [peer])
    if found is None or found.is_from_start:
        return False

    def change(history: History) -> float:
        grid = history.grid(found.signal)
        sizes = _log(grid.values)
        if found.signal == GRADIENT:  # All gradients rise and fall with the loss, so only the layer's share counts.
            sizes -= median(sizes, axis=1)[:, None]
        series = sizes[:, grid.names.index(found.name)]
        return abs(
            median(series[-3:]) - median(series[grid.steps < found.onset][-1 if found.signal == OUTPUT else -8 :])
        )

    with np.errstate(all="ignore"):
        return bool(change(peer) > change(own) + math.log(1.3))


def from_past(own: History, with_gradients: bool = True) -> Departure | None:
    with np.errstate(all="ignore"):
        found = _from_looks(own, OUTPUT, 3) or _from_looks(own, WEIGHTS, 3)
        return found or (_gradient_from_past(own) if with_gradients else None)


def exploded_weights(own: History) -> Departure | None:
    """The layer whose weights have grown by more than any healthy run's do in so few steps."""
    with np.errstate(all="ignore"):
        return _from_looks(own, WEIGHTS, 5, looks_far_back=False)


def _trouble_began(own: History, climb: int | None) -> int:
    latest = own.latest(TOTALS)
    return climb if climb is not None else latest[0] if latest else 0


def _from_looks(own: History, signal: str, factor: float, looks_far_back: bool = True) -> Departure | None:
    grid = own.grid(signal)
    if len(grid.steps) < 2:
        return None
    climb = climb_began(own)
    calm = int((grid.steps <= _trouble_began(own, climb) - _RECENT).sum()) - 1
    calm = min(max(calm, 0), len(grid.steps) - 2)
    is_young = grid.steps[calm] - own.first_step < _YOUNG
    found = _grown(signal, grid, calm, math.log(10 if is_young else factor), climb)
    if found is not None and looks_far_back:  # It may have been growing for longer than the loss has shown.
        sizes = grid.column(found.name)
        while calm and grid.steps[calm - 1] - own.first_step >= _YOUNG and sizes[calm] > 1.5 * sizes[calm - 1]:
            calm -= 1
            found = replace(found, usual=sizes[calm], usual_at=int(grid.steps[calm]), onset=int(grid.steps[calm + 1]))
    # A layer may also have grown slowly, with no sign of it in the loss.
    return found or (_grown(signal, grid, 0, math.log(1000), climb) if looks_far_back else None)


def _grown(signal: str, grid: Grid, reference: int, least: float, climb: int | None) -> Departure | None:
    usual = grid.values[reference]
    floor = 0.1 * median(usual)  # A layer that begins at zero grows by a large factor in any run.
    growth = np.nan_to_num(_log(grid.values[reference:]) - _log(np.maximum(usual, floor)))
    steps = grid.steps[reference:]
    is_layer = np.array([name != INPUT for name in grid.names])
    has_grown = (growth[-1] > least) & is_layer
    if not has_grown.any():
        return None
    # Look at the first reading that shows it, since an explosion soon reaches every layer.
    first = growth[(growth[:, has_grown] > least).any(axis=1).argmax()]
    ahead = first * ((growth[-1] > least / 2) & is_layer)
    column = int((ahead >= min(ahead.max() / 2, least)).argmax() if signal == OUTPUT else ahead.argmax())
    start = max(_start_of_run(growth[:, column] > math.log(1.5)), 1)
    is_between = climb is not None and steps[start - 1] < climb < steps[start]
    name = grid.names[column]
    return Departure(
        signal,
        name,
        common_module([name]),
        int(steps[-1]),
        grid.values[-1, column],
        usual[column],
        climb if climb is not None and is_between else int(steps[start]),
        usual_at=int(steps[0]),
        input_ratio=math.exp(growth[-1, 0]) if not is_layer[0] and growth[-1, 0] > least else None,
    )


def _gradient_from_past(own: History) -> Departure | None:
    began = _trouble_began(own, climb_began(own))
    gradients = own.grid(GRADIENT)
    is_calm = gradients.steps < began
    if is_calm.sum() < 3 or len(gradients.names) < 2:
        return None
    usual = median(gradients.values[is_calm][-16:], axis=0)
    growth = np.nan_to_num(_log(gradients.values[-1]) - _log(np.maximum(usual, 0.01 * median(usual))))
    second, column = np.argsort(growth)[-2:]
    if growth[column] < max(growth[second], 0) + math.log(10):
        return None
    name = gradients.names[column]
    size = gradients.values[-1, column]
    calm_at = int(gradients.steps[is_calm][-1])
    step = int(gradients.steps[-1])
    return Departure(GRADIENT, name, common_module([name]), step, size, usual[column], began, usual_at=calm_at)
