"""TensorBoard event files, one for each run name, written by a single background thread."""

import os
import queue
import socket
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import fsspec
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from lightning_nanwatch.records.internal_errors import InternalErrors

#: Builds ``(run name, step, summary)`` for each event. It is called on the writing thread.
Job = Callable[[], Iterable[tuple[str, int, Summary]]]

_BACKLOG = 4096  # Further jobs are dropped, so that a stalled disk costs neither memory nor training time.
_TIMEOUT_SECONDS = 30.0


class EventFiles:
    """With ``is_held``, the latest jobs wait in memory and no file is made, until ``release`` is called."""

    def __init__(self, folder: str, is_held: bool = False) -> None:
        self._folder = folder
        self._held: deque[tuple[Job, float]] | None = deque(maxlen=256) if is_held else None
        self._files: dict[str, Any] = {}
        self._jobs: queue.Queue[tuple[Job, float] | threading.Event | None] = queue.Queue()
        self._errors = InternalErrors()
        self._thread = threading.Thread(target=self._work, name="nanwatch-writer", daemon=True)
        self._thread.start()

    def submit(self, job: Job, when: float | None = None) -> None:
        if (held := self._held) is not None:
            held.append((job, when or time.time()))
        elif self._jobs.qsize() < _BACKLOG:
            self._jobs.put((job, when or time.time()))

    def release(self) -> None:
        held = self._held
        self._held = None
        for each in list(held or ()):
            self.submit(*each)

    def flush(self) -> None:
        self._jobs.put(done := threading.Event())
        done.wait(_TIMEOUT_SECONDS)

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join(_TIMEOUT_SECONDS)

    def _work(self) -> None:
        while (item := self._jobs.get()) is not None:
            with self._errors.tolerated(f"write curves to {self._folder}"):
                if isinstance(item, tuple):
                    for run, step, summary in item[0]():
                        self._file(run).write(Event(wall_time=item[1], step=step, summary=summary).SerializeToString())
                if self._jobs.empty() or isinstance(item, threading.Event):
                    for file in self._files.values():
                        file.flush()
            if isinstance(item, threading.Event):
                item.set()
        for file in self._files.values():
            with self._errors.tolerated(f"write curves to {self._folder}"):
                file.close()

    def _file(self, run: str) -> Any:
        if run not in self._files:
            system, folder = fsspec.url_to_fs(os.path.join(self._folder, run))
            system.makedirs(folder, exist_ok=True)
            # TensorBoard reads a run's files in the order of their names.
            name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{uuid.uuid4().hex[:6]}"
            self._files[run] = RecordWriter(system.open(f"{folder}/{name}", "wb"))
            self._files[run].write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        return self._files[run]
