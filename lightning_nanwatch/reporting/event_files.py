"""TensorBoard event files, one for each run name, written by a single background thread."""

import io
import os
import queue
import socket
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable

import fsspec
from fsspec.implementations.local import LocalFileSystem
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from lightning_nanwatch.records.internal_errors import InternalErrors

#: Builds ``(run name, step, summary)`` for each event. It is called on the writing thread.
Job = Callable[[], Iterable[tuple[str, int, Summary]]]

_BACKLOG = 4096  # Further jobs are dropped, so that a stalled disk costs neither memory nor training time.
_TIMEOUT_SECONDS = 30.0
_UPLOAD_EVERY = 3.0  # In seconds.
_UPLOAD_BYTES = 256 << 10  # A remote file of this size is followed by a new one.


class _Upload:
    """An event file on an object store, which shows nothing of an open file. So each flush uploads the whole."""

    def __init__(self, system: fsspec.AbstractFileSystem, folder: str) -> None:
        self._system = system
        self._folder = folder
        self._begin()

    def _begin(self) -> None:
        self._path = _new_name(self._folder)
        self._content = io.BytesIO()
        _write_version(RecordWriter(self._content))
        self._uploaded = self._content.tell()

    def write(self, data: bytes) -> None:
        self._content.write(data)

    def flush(self) -> None:
        if self._content.tell() > self._uploaded:
            self._system.pipe_file(self._path, self._content.getvalue())
            self._uploaded = self._content.tell()
        if self._uploaded > _UPLOAD_BYTES:
            self._begin()

    close = flush


def _new_name(folder: str) -> str:
    """TensorBoard reads a run's files in the order of their names."""
    return f"{folder}/events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{uuid.uuid4().hex[:6]}"


def _write_version(file: RecordWriter) -> None:
    file.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())


class EventFiles:
    """With ``is_held``, the latest jobs wait in memory and no file is made, until ``release`` is called."""

    def __init__(self, folder: str, is_held: bool = False) -> None:
        self._folder = folder
        self._held: deque[tuple[Job, float]] | None = deque(maxlen=256) if is_held else None
        self._files: dict[str, RecordWriter] = {}
        self._is_remote = False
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
        flushed_at = 0.0
        while (item := self._next_job()) is not None:
            with self._errors.tolerated(f"write curves to {self._folder}"):
                if isinstance(item, tuple):
                    for run, step, summary in item[0]():
                        self._file(run).write(Event(wall_time=item[1], step=step, summary=summary).SerializeToString())
                is_due = time.monotonic() - flushed_at > _UPLOAD_EVERY or (self._jobs.empty() and not self._is_remote)
                if is_due or isinstance(item, threading.Event):
                    try:
                        for file in self._files.values():
                            file.flush()
                    finally:
                        flushed_at = time.monotonic()
            if isinstance(item, threading.Event):
                item.set()
        for file in self._files.values():
            with self._errors.tolerated(f"write curves to {self._folder}"):
                file.close()

    def _next_job(self) -> tuple[Job, float] | threading.Event | None:
        """When no job comes for a while, return a request to flush."""
        try:
            return self._jobs.get(timeout=_UPLOAD_EVERY)
        except queue.Empty:
            return threading.Event()

    def _file(self, run: str) -> RecordWriter:
        if run not in self._files:
            system, folder = fsspec.url_to_fs(os.path.join(self._folder, run))
            system.makedirs(folder, exist_ok=True)
            self._is_remote = not isinstance(system, LocalFileSystem)
            if self._is_remote:
                self._files[run] = RecordWriter(_Upload(system, folder))
            else:
                self._files[run] = RecordWriter(system.open(_new_name(folder), "wb"))
                _write_version(self._files[run])
        return self._files[run]
