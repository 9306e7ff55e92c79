"""Sees a script's validation: its calls of modules, with gradients off, on a loader that it does not train on.

The outputs that count are the trained model's, and any other module's scalar, which is what a criterion gives. The
script's own arithmetic on them is not seen.
"""

from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from lightning_nanwatch.adapters.pytorch.data import Fetch, PlainData, Reading, plain_tensors
from lightning_nanwatch.capture.events import Events, OutputSeen, OutputsEnded
from lightning_nanwatch.compat.metrics import is_metric
from lightning_nanwatch.records.user_code import calling_line
from lightning_nanwatch.utils.batches import UnreadableBatchError, tensors_of
from lightning_nanwatch.utils.tensors import dense, has_values

_MOST_OUTPUTS = 4


class ScriptEvaluation:
    def __init__(self, events: Events, data: PlainData) -> None:
        self._events = events
        self._data = data
        self._reading: Reading | None = None
        self._is_read_ahead = False
        self._place: tuple[int | None, list[int]] = None, []

    def note_call(self, module: nn.Module, is_model: bool, inputs: Any, output: object) -> None:
        fetches = self._data.untrained_fetches()
        has_last_batch = self._reading is not None and self._is_read_ahead  # It comes after the loader has run out.
        if not (fetches or has_last_batch):
            return
        if module.training if is_model else is_metric(module) or not isinstance(output, Tensor):
            return
        if fetches and fetches[-1].reading is not self._reading:
            self.end()
            self._reading = fetches[-1].reading
            self._is_read_ahead = len(fetches) > 1
        self._find_place(fetches, inputs, is_model)
        with suppress(UnreadableBatchError):
            floats = [
                each for each in tensors_of(output, skims=True) if each[1].is_floating_point() and has_values(each[1])
            ]
            for path, tensor in floats[:_MOST_OUTPUTS]:
                if tensor.numel() and (is_model or not tensor.ndim):
                    key = f"output{path} of the model" if is_model else f"output of {type(module).__name__}"
                    self._events.emit(OutputSeen(key, dense(tensor), calling_line(), *self._place))

    def _find_place(self, fetches: list[Fetch], inputs: Any, is_model: bool) -> None:
        """A criterion has the batch of the model's call before it."""
        found = self._data.fetch_of(plain_tensors(inputs), fetches) if self._is_read_ahead else fetches[-1]
        if found is not None:
            self._place = found.number - 1, found.indices
        elif is_model:
            self._place = None, []

    def end_if_over(self) -> None:
        """A loader that is read beside the training one is left to run out, so that a step gains no host sync."""
        if self._reading is not None and self._reading.has_ended:
            self.end()

    def end(self) -> None:
        if self._reading is not None:
            self._reading = None
            self._events.emit(OutputsEnded())
