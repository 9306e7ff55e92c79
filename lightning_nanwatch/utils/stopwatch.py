"""Measures how long a rank spends on a step, without waiting for the device."""

import time
from collections import deque
from typing import Any

import torch


class Stopwatch:
    """Times steps. On CUDA the host runs ahead, so it uses events, and each reading is for the previous step."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._on_host = device.type != "cuda"
        self._start: Any = None
        self._spans: deque[tuple[Any, Any]] = deque(maxlen=1024)  # A run that never synchronises never reads them.
        self._earlier: deque[list[tuple[Any, Any]]] = deque([[]])

    def _now(self) -> Any:
        if self._on_host:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def start(self) -> None:
        self._start = self._now()

    def stop(self) -> None:
        if self._start is not None:
            self._spans.append((self._start, self._now()))
            self._start = None

    def add(self, seconds: float) -> None:
        """Count time that was measured elsewhere. This works only for the host's clock."""
        self._spans.append((0.0, seconds))

    def read(self) -> float:
        """Return the total seconds between each start and stop since the last reading."""
        spans = list(self._spans)
        self._spans.clear()
        if self._on_host:
            return sum(stop - start for start, stop in spans)
        self._earlier.append(spans)
        return sum(start.elapsed_time(stop) for start, stop in self._earlier.popleft() if stop.query()) / 1000
