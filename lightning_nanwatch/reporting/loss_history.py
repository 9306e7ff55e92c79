"""Every rank's loss over a whole run, in bounded memory, for the heat map."""

from bisect import bisect_right
from collections.abc import Callable

import numpy as np

from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.reporting.drawing.rank_distances import departure

_MOST_COLUMNS = 256
_MOST_MARKS = 200
_AT_ONCE = 32  # Steps are added in groups of this size, which is much cheaper than adding each alone.


def marks_of(incident: Incident) -> list[tuple[int, str]]:
    """The steps at which a figure marks this incident, each with its severity or with ``"onset"``."""
    if incident.severity not in ("error", "warning") or not isinstance(incident.step, int):
        return []
    onsets = [(incident.onset, "onset")] if isinstance(incident.onset, int) else []
    return [(incident.step, incident.severity), *onsets]


class LossHistory:
    """Each column is the mean of some steps. When there are too many, neighbours are merged."""

    def __init__(self) -> None:
        self._sums: list[np.ndarray] = []
        self._steps: list[int] = []  # The first step of each column.
        self._width = 1
        self._filled = 1
        self._began: list[tuple[int, int]] = []
        self._marks: list[tuple[int, str]] = []
        self._waiting: list[tuple[int, np.ndarray]] = []

    def add(self, step: int, losses: np.ndarray) -> None:
        self._waiting.append((step, losses))
        if len(self._waiting) == _AT_ONCE:
            self._catch_up()

    def _catch_up(self) -> None:
        waiting = self._waiting
        self._waiting = []
        with np.errstate(invalid="ignore"):
            for step, losses in waiting:
                self._take(step, losses)

    def _take(self, step: int, losses: np.ndarray) -> None:
        if self._filled < self._width:
            self._sums[-1] = self._sums[-1] + losses
            self._filled += 1
            return
        if len(self._sums) == _MOST_COLUMNS:
            self._sums = [a + b for a, b in zip(self._sums[::2], self._sums[1::2], strict=True)]
            self._steps = self._steps[::2]
            self._width = 2 * self._width
        self._sums.append(losses.astype(float))
        self._steps.append(step)
        self._filled = 1

    def mark(self, incident: Incident, names_all: bool) -> None:
        if len(self._marks) < _MOST_MARKS:
            self._marks += marks_of(incident)
            self._began += [] if names_all else [(rank, incident.step or 0) for rank in incident.ranks[:8]]

    def painter(self) -> Callable[[], tuple[int, bytes]] | None:
        """Return a function that gives the last step and a PNG of the history so far. Any thread may call it."""
        self._catch_up()
        sums = list(self._sums)
        steps = list(self._steps)
        began = list(self._began)
        marks = list(self._marks)
        counts = [self._width] * (len(sums) - 1) + [self._filled]

        def paint() -> tuple[int, bytes]:
            from lightning_nanwatch.reporting.drawing import figures, heat_maps  # matplotlib is slow to import.

            suspects = {rank for rank, _ in began}
            distances = departure(np.array(sums).T / counts, suspect=min(suspects) if len(suspects) == 1 else None)
            origins = [(rank, steps[max(0, bisect_right(steps, step) - 1)]) for rank, step in began]
            title = "Training loss: each rank against the others"
            heat_map = heat_maps.of_ranks(title, distances, steps, range(len(distances)), origins)
            return steps[-1], heat_maps.card(heat_map, figures.StepAxis(min(steps), max(steps) + counts[-1] - 1, marks))

        return paint if sums else None
