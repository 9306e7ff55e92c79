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
from lightning_nanwatch.utils.random_state import own_draws_undone

Points = list[tuple[int, dict[str, float]]]  # Each has a step and its values by key.
_BACKLOG = 4096  # Further points are dropped, so that a stalled logger costs neither memory nor training time.
_MOST_INCIDENTS = 50
_LAST_WAIT = 10.0
_TURN = 0.05  # A logger that takes turns with the training gets no further point once a turn has lasted this long.
_PAUSE = 9  # After such a turn the training goes on for this many times as long.


class Destination:
    """One logger. Its methods are called on one background thread, in order."""

    name: str
    #: The training thread waits this many seconds for a call, so that a quick logger is never used by two threads at
    #: once, and gets its steps in order.
    patience = 0.05
    interval = 0.0  # Points are collected for this many seconds, and then sent together.
    #: Its ``log`` runs the user's code, so the training thread waits for each call, and a slow logger gets fewer turns.
    takes_turns = False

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
        self._next_time = 0.0
        self._incidents = 0
        self._thread = threading.Thread(target=self._work, name="nanwatch-logger", daemon=True)
        self._thread.start()

    def add(self, step: int, values: dict[str, float]) -> None:
        """Keep a point for the next ``send``. Any thread may call this."""
        self._points.append((step, values))

    def send(self) -> None:
        """Pass on the points, unless the logger is still busy. Only the training thread may call this."""
        destination = self._destination
        if self._points and self._latest.is_set() and (began := time.monotonic()) >= self._next_time:
            self._submit_points(began + _TURN).wait(destination.patience)
            seconds = time.monotonic() - began
            is_slow = destination.takes_turns and seconds > _TURN
            self._next_time = began + (seconds * (1 + _PAUSE) if is_slow else destination.interval)

    def _take_points(self) -> Points:
        return sorted((self._points.popleft() for _ in range(len(self._points))), key=lambda each: each[0])

    def _submit_points(self, deadline: float) -> threading.Event:
        if self._destination.takes_turns:
            return self._submit(partial(self._log_until, deadline))
        return self._submit(partial(self._destination.log, self._take_points()))

    def _log_until(self, deadline: float) -> None:
        points = deque(self._take_points())
        with own_draws_undone():
            while points and time.monotonic() < deadline:
                self._destination.log([points.popleft()])
        self._points.extendleft(reversed(points))

    def report(self, incident: Incident) -> None:
        self._incidents += 1
        if self._incidents <= _MOST_INCIDENTS or incident.action == "raise":
            done = self._submit(partial(self._destination.report, incident))
            done.wait(_LAST_WAIT / 2 if incident.action == "raise" else 0)  # The process may exit straight after.

    def close(self) -> None:
        if self._points or self._destination.takes_turns:  # A call that is under way may yet put points back.
            self._submit_points(time.monotonic() + _LAST_WAIT)
        done = self._submit(self._destination.close)
        self._jobs.put(None)
        if is_done := done.wait(_LAST_WAIT + self._destination.patience):
            self._thread.join()
        if self._points or not is_done:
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
