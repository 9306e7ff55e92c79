"""Reading the ranks' curves back from TensorBoard event files.

TensorBoard's own reader passes over a damaged file in silence, and checksums every byte in Python.
Here only the lengths are checksummed.
"""

import math
import struct
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

from lightning_nanwatch.reporting.saved_runs import CURVE_RUN

#: The steps in increasing order, and the value at each.
Curve = tuple[np.ndarray, np.ndarray]

_PREFIX = "nanwatch/"


def read_curves(folder: Path) -> tuple[dict[str, dict[str, Curve]], list[str]]:
    """The curves by tag and then by run name, and a sentence for each file that could not be read to its end."""
    curves: dict[str, dict[str, Curve]] = defaultdict(dict)
    problems = []
    runs = [each for each in folder.glob("*_*") if CURVE_RUN.fullmatch(each.name)]
    for run in sorted(runs, key=lambda each: (len(each.name), each.name)):
        points: dict[str, dict[int, float]] = defaultdict(dict)
        for file in sorted(run.glob("*tfevents*")):
            try:
                _collect(file, points)
            except (EOFError, DecodeError):
                problems.append(f"{file} is truncated or damaged; its curves end early.")
            except OSError as error:
                problems.append(f"{file} cannot be read ({error.strerror}).")
        for tag, values in points.items():
            if tag.startswith(_PREFIX):
                steps = sorted(values)
                curves[tag.removeprefix(_PREFIX)][run.name] = np.array(steps), np.array([values[s] for s in steps])
    return dict(curves), problems


def _collect(file: Path, points: dict[str, dict[int, float]]) -> None:
    """Add a file's points. A step that ran again keeps its last value, unless an earlier one was non-finite."""
    for record in _records(file):
        event = Event.FromString(record)
        step = event.step
        for value in event.summary.value:
            if value.HasField("simple_value"):
                known = points[value.tag]
                if math.isfinite(known.get(step, 0.0)):
                    known[step] = value.simple_value


def _records(file: Path) -> Iterator[bytes]:
    with file.open("rb") as stream:
        while header := stream.read(12):
            length = _length(header)
            record = stream.read(length + 4)
            if len(record) < length + 4:
                raise EOFError
            yield record[:length]


@lru_cache(maxsize=1024)
def _length(header: bytes) -> int:
    if len(header) < 12 or struct.unpack("<I", header[8:])[0] != masked_crc32c(header[:8]):
        raise EOFError
    return struct.unpack("<Q", header[:8])[0]
