"""Each rank's curves in TensorBoard.

Training steps are held back for ``LEAD_UP`` steps. An incident can then have all of them written, in order:
TensorBoard takes a step that goes backwards for a restart and drops what came after it.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard.summary import text

from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.reporting.event_files import EventFiles

LEAD_UP = 32
SHARED_RUN = "all_ranks"

#: For each tag, one value a rank, masked where a rank has none.
Values = dict[str, np.ndarray]


@dataclass
class Point:
    step: int
    values: Values
    wanted: bool
    when: float = field(default_factory=time.time)


def _scalars(values: dict[str, float]) -> Summary:
    return Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])


def _events(point: Point, ranks: list[int]) -> Iterator[tuple[str, int, Summary]]:
    for rank in ranks:
        own = {f"nanwatch/{tag}": each[rank] for tag, each in point.values.items() if each[rank] is not np.ma.masked}
        if own:
            yield f"rank_{rank}", point.step, _scalars(own)
    present = {tag: np.ma.compressed(each).astype(float) for tag, each in point.values.items()}
    with np.errstate(invalid="ignore"):
        spread = {f"nanwatch_spread/{tag}": np.ptp(each) for tag, each in present.items() if len(each) > 1}
    if spread:
        yield SHARED_RUN, point.step, _scalars(spread)


class Curves:
    """Rank 0 makes one. Safe to call from any thread."""

    def __init__(self, folder: str, world_size: int) -> None:
        self._files = EventFiles(folder)
        self._ranks = list(range(world_size))
        self._held: deque[Point] = deque()
        self._lock = threading.Lock()

    def add_step(self, point: Point) -> None:
        with self._lock:
            self._held.append(point)
            if len(self._held) > LEAD_UP and (oldest := self._held.popleft()).wanted:
                self.write(oldest)

    def write(self, point: Point) -> None:
        self._files.submit(partial(_events, point, self._ranks), point.when)

    def _release(self, everything: bool) -> None:
        with self._lock:
            while self._held:
                if (point := self._held.popleft()).wanted or everything:
                    self.write(point)

    def add_incident(self, incident: Incident) -> None:
        if incident.severity != "note":
            self._release(everything=True)
        # The Text tab renders Markdown. An indented block is shown as it is, whatever it contains.
        block = "\n".join(f"    {line}" for line in incident.message.splitlines())
        summary = text(f"nanwatch/{incident.kind}", block)
        self._files.submit(lambda: [(SHARED_RUN, incident.step or 0, summary)])
        if incident.severity == "error" and incident.action != "skip":
            self._files.flush()

    def close(self, failed: bool) -> None:
        self._release(everything=failed)
        self._files.close()
