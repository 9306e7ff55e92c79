"""Passes curves and incidents to a logger of the user's, which may be slow or may fail."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.internal_errors import InternalErrors
from lightning_nanwatch.reporting.message import plain

Points = list[tuple[int, dict[str, float]]]  # Each has a step and its values by key.
_BACKLOG = 4096  # Further points are dropped, so that a stalled logger costs neither memory nor training time.
_MOST_INCIDENTS = 50
_LAST_WAIT = 10.0


class Destination:
    """One logger. Its methods are called on one background thread, in order."""

    name: str
    #: The training thread waits this many seconds for a call, so that a quick logger is never used by two threads at
    #: once, and gets its steps in order.
    patience = 0.05
    interval = 0.0  # Points are collected for this many seconds, and then sent together.
    is_given_up = False  # The run has ended without waiting any longer, so no further point should be sent.

    def log(self, points: Points) -> None:
        raise NotImplementedError

    def report(self, incident: Incident) -> None:
        """Show an incident, if the logger has a way to."""

    def close(self) -> None:
        """Send whatever has been held back."""


class Delivery:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._errors = InternalErrors()
        self._jobs: queue.Queue[tuple[Callable[[], None], threading.Event] | None] = queue.Queue()
        self._points: deque[tuple[int, dict[str, float]]] = deque(maxlen=_BACKLOG)
        self._latest = threading.Event()
        self._latest.set()
        self._sent_at = 0.0
        self._incidents = 0
        self._thread = threading.Thread(target=self._work, name="nanwatch-logger", daemon=True)
        self._thread.start()

    def add(self, step: int, values: dict[str, float]) -> None:
        """Keep a point for the next ``send``. Any thread may call this."""
        self._points.append((step, values))

    def send(self) -> None:
        """Pass on the points, unless the logger is still busy. Only the training thread may call this."""
        if self._points and self._latest.is_set() and time.monotonic() >= self._sent_at + self._destination.interval:
            self._submit_points().wait(self._destination.patience)

    def _submit_points(self) -> threading.Event:
        points = sorted((self._points.popleft() for _ in range(len(self._points))), key=lambda each: each[0])
        self._sent_at = time.monotonic()
        return self._submit(partial(self._destination.log, points))

    def report(self, incident: Incident) -> None:
        self._incidents += 1
        if self._incidents <= _MOST_INCIDENTS or incident.action == "raise":
            done = self._submit(partial(self._destination.report, incident))
            done.wait(_LAST_WAIT / 2 if incident.action == "raise" else 0)  # The process may exit straight after.

    def close(self) -> None:
        if self._points:
            self._submit_points()
        done = self._submit(self._destination.close)
        self._jobs.put(None)
        if done.wait(_LAST_WAIT):
            self._thread.join()
        else:
            self._destination.is_given_up = True
            self._errors.warn_once(
                "slow", f"{self._destination.name} is slow, so it may lack the last per-rank curves."
            )

    def _submit(self, job: Callable[[], None]) -> threading.Event:
        self._latest = done = threading.Event()
        self._jobs.put((job, done))
        return done

    def _work(self) -> None:
        while (item := self._jobs.get()) is not None:
            try:
                item[0]()
            except Exception as error:
                text = f"could not write to {self._destination.name} ({error!r}). Training goes on."
                self._errors.warn_once("failed", plain(text))
            item[1].set()
