"""Writes each rank's curves to TensorBoard.

The last ``LEAD_UP`` training steps are held back, so that an incident can have all of them written in order. The order
matters because TensorBoard treats a step that goes backwards as a restart, and drops the later points. A step that is
to be logged is held for ``_HELD_SECONDS`` at most, so that a killed run loses no more than that.
"""

import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard.summary import custom_scalars, text

from lightning_nanwatch.layers.watch import LeadUp
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.reporting import lead_up as lead_ups
from lightning_nanwatch.reporting.event_files import EventFiles
from lightning_nanwatch.reporting.loss_history import LossHistory
from lightning_nanwatch.reporting.saved_runs import SHARED_RUN

LEAD_UP = 32
_HELD_SECONDS = 2.0
_HEAT_MAP_EVERY = 300.0  # In seconds. It is also drawn at the end, and at an incident after a tenth of this time.
_BAND: dict[str, Callable[..., float]] = {"band_min": np.min, "band_median": np.median, "band_max": np.max}
_MOST_LEAD_UPS = 16
# TensorBoard opens on the tags that sort first, so the losses are written once more under these.
_OPENING = {"nanwatch/train_loss": "_loss_of_each_rank/train", "nanwatch/val_loss": "_loss_of_each_rank/validation"}
_CHARTS = {
    "Training loss of each rank": "nanwatch/train_loss",
    "Own gradient norm": "nanwatch/grad_norm",
    "Validation loss": "nanwatch/val_loss",
    "Spread of the loss across ranks": "nanwatch_spread/train_loss",
    "Step time": "nanwatch/step_time",
    "Wait for data": "nanwatch/data_wait",
    "Batch size": "nanwatch/batch_size",
    "Learning rate": "nanwatch/learning_rate",
    "Memory in MiB": "nanwatch/memory",
}

#: Each tag has one value for each rank, which is masked if the rank has none.
Values = dict[str, np.ndarray]


@dataclass
class Point:
    step: int
    values: Values
    wanted: bool
    when: float = field(default_factory=time.time)


def _scalars(values: dict[str, float]) -> Summary:
    return Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])


def _by_run(values: Values, ranks: list[int], band: bool) -> dict[str, dict[str, float]]:
    runs = {
        f"rank_{rank}": {
            f"nanwatch/{tag}": each[rank] for tag, each in values.items() if each[rank] is not np.ma.masked
        }
        for rank in ranks
    }
    if band:
        present = {f"nanwatch/{tag}": np.ma.compressed(each).astype(float) for tag, each in values.items()}
        finite = {tag: each[np.isfinite(each)] for tag, each in present.items()}
        for run, statistic in _BAND.items():
            runs[run] = {tag: statistic(each) if len(each) else np.nan for tag, each in finite.items()}
    return runs


def _events(point: Point, ranks: list[int], band: bool) -> Iterator[tuple[str, int, Summary]]:
    present = {tag: np.ma.compressed(each).astype(float) for tag, each in point.values.items()}
    with np.errstate(invalid="ignore"):
        spread = {f"nanwatch_spread/{tag}": np.ptp(each) for tag, each in present.items() if len(each) > 1}
    runs = _by_run(point.values, ranks, band) | {SHARED_RUN: spread}
    for run, values in runs.items():
        if values:
            yield run, point.step, _scalars(values | {_OPENING[tag]: values[tag] for tag in _OPENING.keys() & values})


def _picture(tag: str, step: int, png: bytes) -> tuple[str, int, Summary]:
    width, height = struct.unpack(">II", png[16:24])
    image = Summary.Image(width=width, height=height, colorspace=3, encoded_image_string=png)
    return SHARED_RUN, step, Summary(value=[Summary.Value(tag=tag, image=image)])


class Curves:
    """Writes the curves on rank 0. It is safe to call from any thread.

    With more than ``most_runs`` ranks, it writes their minimum, median and maximum, and the ranks that incidents name.
    """

    def __init__(self, folder: str, world_size: int, most_runs: int, is_held: bool = False) -> None:
        self._files = EventFiles(folder, is_held)
        self._world_size = world_size
        self._most_runs = most_runs
        self._band = world_size > most_runs
        self._ranks = [] if self._band else list(range(world_size))
        self._held: deque[Point] = deque()
        self._history = LossHistory()
        self._drawn_at = time.time()
        self._lead_ups = 0
        self._lead_up_ends: dict[int, int] = {}  # Each rank's lead-up has been written up to this step.
        self._lock = threading.RLock()
        layout = custom_scalars({"NanWatch": {title: ["Multiline", [f"{tag}$"]] for title, tag in _CHARTS.items()}})
        self._files.submit(lambda: [(SHARED_RUN, 0, layout)])

    def add_step(self, point: Point) -> None:
        with self._lock:
            self._held.append(point)
            if len(self._held) > LEAD_UP and (oldest := self._held.popleft()).wanted:
                self.write(oldest)
            if self._world_size > 1 and "train_loss" in point.values:
                self._history.add(point.step, point.values["train_loss"])
                if point.when - self._drawn_at > _HEAT_MAP_EVERY:
                    self._draw()

    def catch_up(self, unfinished: Point | None) -> None:
        """Write the points that have waited long enough, apart from one that may still change."""
        with self._lock:
            due = time.time() - _HELD_SECONDS
            while any(each.wanted and each.when < due and each is not unfinished for each in self._held):
                if (oldest := self._held.popleft()).wanted:
                    self.write(oldest)

    def write(self, point: Point) -> None:
        self._files.submit(partial(_events, point, self._ranks, self._band), point.when)

    @property
    def ranks(self) -> list[int]:
        """The ranks that have runs of their own."""
        return self._ranks

    def write_own(self, rank: int, step: int, values: dict[str, float]) -> None:
        """Write whole tags of one rank. If rank 0 has no run of its own, its values stand for all ranks."""
        run = f"rank_{rank}" if rank in self._ranks else SHARED_RUN
        self._files.submit(lambda: [(run, step, _scalars(values))])

    def _lead_up_events(self, lead_up: LeadUp, incident: Incident) -> Iterator[tuple[str, int, Summary]]:
        for rank in lead_up.histories:
            # In a band, one peer stands for the others.
            is_peer = rank == min(lead_up.histories.keys() - {lead_up.rank}, default=None)
            if not (rank in self._ranks or is_peer):
                continue
            for step, values in lead_ups.points(lead_up, rank).items():
                if step > self._lead_up_ends.get(rank, -1):
                    self._lead_up_ends[rank] = step
                    yield f"rank_{rank}" if rank in self._ranks else SHARED_RUN, step, _scalars(values)
        if (png := lead_ups.picture(lead_up, incident)) is not None:
            yield _picture(f"nanwatch/layer_heat_map/rank_{lead_up.rank}", incident.step or 0, png)

    def flat(self, values: Values) -> dict[str, float]:
        """The same curves for a logger that has one run, under keys such as ``nanwatch/train_loss/rank_1``."""
        by_run = _by_run(values, self._ranks, self._band)
        return {f"{tag}/{run}": float(value) for run, each in by_run.items() for tag, value in each.items()}

    def _draw(self) -> None:
        with self._lock:
            self._drawn_at = time.time()
            if paint := self._history.painter():
                self._files.submit(lambda: [_picture("nanwatch/heat_map", *paint())])

    def _follow(self, incident: Incident) -> None:
        """Write the held steps, and start writing the incident's ranks unless it names all of them."""
        with self._lock:
            if len(incident.ranks) < self._world_size:
                self._ranks = list(dict.fromkeys([*self._ranks, *incident.ranks]))[: self._most_runs]
            self._history.mark(incident, names_all=len(incident.ranks) >= self._world_size)
            self._release(everything=True)
            if incident.kind == "hang" or time.time() - self._drawn_at > _HEAT_MAP_EVERY / 10:
                self._draw()

    def _release(self, everything: bool) -> None:
        with self._lock:
            while self._held:
                if (point := self._held.popleft()).wanted or everything:
                    self.write(point)

    def add_incident(self, incident: Incident, lead_up: LeadUp | None = None) -> None:
        if incident.severity != "note":
            self._files.release()
            self._follow(incident)
            if lead_up is not None and (self._lead_ups < _MOST_LEAD_UPS or incident.action == "raise"):
                self._lead_ups += 1
                self._files.submit(partial(self._lead_up_events, lead_up, incident))
        # The Text tab renders Markdown. An indented block is shown as it is, whatever it contains.
        block = "\n".join(f"    {line}" for line in incident.message.splitlines())
        summary = text(f"nanwatch/{incident.kind}", block)
        self._files.submit(lambda: [(SHARED_RUN, incident.step or 0, summary)])
        if incident.severity == "error" and incident.action != "skip":
            self._files.flush()

    def close(self, failed: bool) -> None:
        self._release(everything=failed)
        self._draw()
        self._files.close()
