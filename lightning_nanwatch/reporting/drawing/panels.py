"""Chooses the figures of one run's page: an overview of the whole run, and a close-up of each onset."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.reporting.drawing import charts, heat_maps
from lightning_nanwatch.reporting.drawing.figures import PAGE, StepAxis
from lightning_nanwatch.reporting.drawing.heat_maps import HeatMap
from lightning_nanwatch.reporting.drawing.rank_distances import FAR, departure
from lightning_nanwatch.reporting.event_reader import GRADIENT_OF, OUTPUT_OF, Curve
from lightning_nanwatch.reporting.loss_history import marks_of
from lightning_nanwatch.reporting.saved_runs import SHARED_RUN
from lightning_nanwatch.utils.medians import median

_MAIN = ("train_loss", "grad_norm")
_NEXT = ("val_loss", "test_loss", "learning_rate", "memory", "step_time", "data_wait", "batch_size")
_UNITS = {"memory": " in MiB", "step_time": " in seconds", "data_wait": " in seconds"}
_MOST_CHARTS = 16
_MOST_LAYER_MAPS = 2
_MOST_CLOSE_UPS = 4
_MOST_MARKS = 100
_AROUND = 12  # A close-up shows at least this many steps before the onset.


@dataclass(frozen=True)
class Panel:
    title: str
    svg: str
    finding: str = ""
    key: dict[str, str] = field(default_factory=dict)  # Only a heat map has one.


def _number(name: str) -> int:
    return int(name.removeprefix("rank_")) if name.startswith("rank_") else -1


def _aligned(curve: Curve | None, steps: np.ndarray) -> np.ndarray:
    row = np.ma.array(np.zeros(len(steps)), mask=True)
    if curve is not None:
        is_there = np.isin(curve[0], steps)
        row[np.searchsorted(steps, curve[0][is_there])] = curve[1][is_there]
    return row


def _names_some(incident: Incident) -> bool:
    return len(incident.ranks) < max(incident.world_size, 2)


class Panels:
    """``curves`` must not be empty."""

    def __init__(self, curves: dict[str, dict[str, Curve]], incidents: list[Incident]) -> None:
        self._curves = curves
        self._alarms = [each for each in incidents if marks_of(each) and isinstance(each.ranks, list)]
        self._in_training = [each for each in self._alarms if each.stage == "train" and each.ranks]
        steps = [steps for runs in curves.values() for steps, _ in runs.values()]
        first = int(min(each[0] for each in steps))
        last = int(max(each[-1] for each in steps))
        marks = list(dict.fromkeys(mark for each in self._alarms for mark in marks_of(each)))
        marks = [*marks[: _MOST_MARKS - 2], *marks[_MOST_MARKS - 2 :][-2:]]
        marked = [step for step, _ in marks]
        self._axis = StepAxis(min([first, *marked]), max([last, *marked]), marks)
        self._rank_maps = [each for tag in _MAIN if (each := self._rank_map(tag))]
        runs = self._worst_ranks_first()
        self.colours = charts.colours_for(runs)
        if len(self.colours) == len(runs):
            self.colours = charts.colours_for(sorted(runs, key=_number))
        self.runs_left_out = len(runs) - len(self.colours)
        others = sorted(tag for tag in curves if not tag.startswith((GRADIENT_OF, OUTPUT_OF)))
        tags = [tag for tag in dict.fromkeys([*_MAIN, *_NEXT, *others]) if tag in curves]
        self._tags = tags[:_MOST_CHARTS]
        self.tags_left_out = tags[_MOST_CHARTS:]

    def overview(self) -> list[Panel]:
        axis = self._axis
        main = [self._chart(tag, axis, 1.6) for tag in self._tags if tag in _MAIN]
        firsts: dict[int, Incident] = {}
        for incident in sorted(self._in_training, key=lambda each: each.onset is None):
            firsts.setdefault(incident.ranks[0], incident)
        layer_maps = map(self._layer_map, list(firsts.values())[:_MOST_LAYER_MAPS])
        maps = [self._map(each, axis) for each in (*self._rank_maps, *layer_maps)]
        rest = [self._chart(tag, axis, 0.9) for tag in self._tags if tag not in _MAIN]
        return [each for each in (*main, *maps, *rest) if each is not None]

    def close_ups(self) -> list[tuple[Incident, list[Panel]]]:
        """Each incident of training gets one, unless an earlier close-up shows its onset."""
        found: list[tuple[Incident, list[Panel]]] = []
        shown: list[StepAxis] = []
        for incident in sorted(self._in_training, key=lambda each: each.onset is None):
            onset, step = min(marks_of(incident))[0], max(marks_of(incident))[0]
            if len(shown) == _MOST_CLOSE_UPS or any(each.first <= onset <= each.last for each in shown):
                continue
            margin = max(_AROUND, (step - onset) // 4)
            axis = StepAxis(
                max(onset - margin, self._axis.first), min(step + margin, self._axis.last), self._axis.marks
            )
            shown.append(axis)
            outputs = [tag for tag in self._curves if tag.startswith(OUTPUT_OF)]
            named = [tag for tag in outputs if tag == f"{OUTPUT_OF}{incident.module}"]
            drawn = [self._chart(tag, axis, 1.1) for tag in (*_MAIN, *(named or outputs[:1] * bool(incident.onset)))]
            if panels := [each for each in (*drawn, self._map(self._layer_map(incident), axis)) if each is not None]:
                found.append((incident, panels))
        return sorted(found, key=lambda each: each[0].step or 0)

    def _chart(self, tag: str, axis: StepAxis, height: float) -> Panel | None:
        if not (curves := charts.within(self._curves.get(tag, {}), axis)):
            return None
        axes = charts.draw(curves, self.colours, axis, height)
        title = tag + _UNITS.get(tag, "") + " (root mean square)" * tag.startswith(OUTPUT_OF)
        title += " (log scale)" * (axes.get_yscale() == "log")
        return Panel(title, charts.svg(axes), ", ".join(charts.nonfinite_points(curves)[:4]))

    def _map(self, heat_map: HeatMap | None, axis: StepAxis) -> Panel | None:
        if heat_map is None or not ((heat_map.steps >= axis.first) & (heat_map.steps <= axis.last)).any():
            return None
        picture = charts.svg(heat_maps.draw(heat_map, PAGE, axis))
        return Panel(heat_map.title, picture, heat_map.finding, heat_maps.key_of(heat_map))

    def _rank_map(self, tag: str) -> HeatMap | None:
        curves = self._curves.get(tag, {})
        names = sorted((name for name in curves if name.startswith("rank_")), key=_number)
        if not names or len(curves) < 2:
            return None
        steps = np.unique(np.concatenate([curves[name][0] for name in names]))
        centre = None
        if "band_median" in curves:
            centre = _aligned(curves["band_median"], steps)
            centre = np.ma.where(np.ma.getmaskarray(centre), _aligned(curves.get(SHARED_RUN), steps), centre)
            centre = np.ma.masked_invalid(centre).filled(np.nan)
        ranks = list(map(_number, names))
        suspects = {rank for each in self._in_training if _names_some(each) for rank in each.ranks} & set(ranks)
        suspect = ranks.index(min(suspects)) if len(suspects) == 1 else None
        distances = departure(np.ma.stack([_aligned(curves[name], steps) for name in names]), centre, suspect)
        began = [(rank, each.step or 0) for each in self._in_training[:_MOST_MARKS] for rank in each.ranks[:8]]
        return heat_maps.of_ranks(f"{tag}: each rank against its peers", distances, steps.tolist(), ranks, began)

    def _layer_map(self, incident: Incident) -> HeatMap | None:
        layers = {
            tag.removeprefix(GRADIENT_OF): runs for tag, runs in self._curves.items() if tag.startswith(GRADIENT_OF)
        }
        runs = dict.fromkeys(run for each in layers.values() for run in each)
        rank = next((each for each in incident.ranks if f"rank_{each}" in runs), None)
        if rank is None:
            return None
        layers = {name: each for name, each in layers.items() if f"rank_{rank}" in each}
        steps = np.unique(np.concatenate([each[f"rank_{rank}"][0] for each in layers.values()]))

        def grid(run: str) -> np.ndarray:
            return np.ma.stack([_aligned(each.get(run), steps) for each in layers.values()])

        others = [np.ma.filled(grid(run), np.nan) for run in runs if _number(run) not in incident.ranks]
        peers = median(others, axis=0) if others and _names_some(incident) else None
        module = str(incident.module) if incident.module and incident.kind != "nonfinite" else None
        return heat_maps.of_layers(rank, list(layers), steps, grid(f"rank_{rank}"), peers, module)

    def _worst_ranks_first(self) -> list[str]:
        named = Counter(rank for each in self._alarms for rank in each.ranks)
        far: Counter[int] = Counter()
        for each in self._rank_maps:
            counts = (~(np.ma.filled(each.values, 0) < FAR)).sum(axis=1).tolist()
            far.update(dict(zip(map(int, each.rows), counts, strict=True)))
        names = {name for runs in self._curves.values() for name in runs}
        return sorted(names, key=lambda name: (-named[_number(name)], -far[_number(name)], _number(name), name))
