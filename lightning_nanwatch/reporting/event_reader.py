"""Reading the ranks' curves back from TensorBoard event files."""

import math
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.errors import OpError, OutOfRangeError
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import PyRecordReader_New

from lightning_nanwatch.reporting.saved_runs import CURVE_RUN, SHARED_RUN

#: The steps in increasing order, and the value at each.
Curve = tuple[np.ndarray, np.ndarray]

#: These begin the names of the curves of a layer's gradient norm, and of the size of its output.
GRADIENT_OF = "gradient of "
OUTPUT_OF = "output of "
_NAMES = {
    "nanwatch_layers/grad_norm/": GRADIENT_OF,
    "nanwatch_lead_up/grad_norm/": GRADIENT_OF,
    "nanwatch_lead_up/output/": OUTPUT_OF,
    "nanwatch_lead_up/": "",
    "nanwatch/": "",
}


def _name_of(tag: str) -> str | None:
    return next((name + tag.removeprefix(prefix) for prefix, name in _NAMES.items() if tag.startswith(prefix)), None)


def read_curves(folder: Path) -> tuple[dict[str, dict[str, Curve]], list[str]]:
    """The curves by name and then by run name, and a sentence for each file that could not be read to its end.

    The steps that led up to an incident are merged into the curves.
    """
    curves: dict[str, dict[str, Curve]] = defaultdict(dict)
    problems = []
    runs = [each for each in folder.glob("*_*") if CURVE_RUN.fullmatch(each.name) or each.name == SHARED_RUN]
    for run in sorted(runs, key=lambda each: (len(each.name), each.name)):
        points: dict[str, dict[int, float]] = defaultdict(dict)
        for file in sorted(run.glob("*tfevents*")):
            try:
                _collect(file, points)
            except (OpError, DecodeError):
                problems.append(f"{file} is truncated or damaged; its curves end early.")
            except OSError as error:
                problems.append(f"{file} cannot be read ({error.strerror}).")
        merged: dict[str, dict[int, float]] = defaultdict(dict)
        for tag, values in points.items():
            if (name := _name_of(tag)) is not None:
                merged[name] |= {
                    step: each for step, each in values.items() if math.isfinite(merged[name].get(step, 0))
                }
        for name, values in merged.items():
            if steps := sorted(values):
                curves[name][run.name] = np.array(steps), np.array([values[step] for step in steps])
    return dict(curves), problems


def _collect(file: Path, points: dict[str, dict[int, float]]) -> None:
    """Add a file's points. A step that ran again keeps its last value, unless an earlier one was non-finite."""
    reader = PyRecordReader_New(str(file))  # TensorBoard's loaders use this too, but pass over damage in silence.
    with suppress(OutOfRangeError):  # The file has ended.
        while True:
            reader.GetNext()
            event = Event.FromString(reader.record())
            for value in event.summary.value:
                if value.HasField("simple_value") and math.isfinite(points[value.tag].get(event.step, 0.0)):
                    points[value.tag][event.step] = value.simple_value
