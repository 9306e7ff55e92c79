"""Each rank's background thread, which publishes its progress and receives what other ranks post to the store.

It has its own connection to the store. It never touches the device, and touches a process group only to abort it.
"""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from traceback import walk_stack
from typing import NamedTuple, NoReturn

from lightning_nanwatch.comm.channel import Channel
from lightning_nanwatch.comm.waiting import Stack, stack_of, waits_for_peers
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.internal_errors import InternalErrors
from lightning_nanwatch.records.progress import Progress
from lightning_nanwatch.utils.processes import end_process

BRIEF_WAIT = 10.0  # A rank that is exiting waits this many seconds for the others.
_ABORT_AFTER = 3.0  # A rank that was told to stop gets this many seconds to notice by itself.


class HostLeaves(NamedTuple):
    """Rank 0 posts this when it exits in good order, and takes the store with it."""

    progress: Progress


class Heartbeat(threading.Thread):
    """Create it on the training thread.

    Once the run has been stopped, it ends the process if that thread stays in a collective for ``GRACE`` seconds.
    """

    GRACE = 20.0

    def __init__(
        self, channel: Channel, progress: Progress, errors: InternalErrors, count_collectives: Callable[[], int]
    ) -> None:
        super().__init__(name="nanwatch", daemon=True)
        self._count_collectives = count_collectives
        self.channel = channel
        self._rank = channel.rank
        self._progress = progress
        self.interval = 0.25 + channel.world_size / 500
        self.record: Callable[[Incident], None] = lambda _: None  # Rank 0 calls this to record a posted incident.
        self.hear: Callable[[Incident], None] = lambda _: None  # Every rank calls this after that.
        self.cut_off: Callable[[], None] = lambda: None
        self.before_sign_off: Callable[[], None] = lambda: None
        self.before_exit: Callable[[], None] = lambda: None
        self._stopping = threading.Event()
        self._lock = threading.RLock()
        self._errors = errors
        self.last_post = 0  # This rank has heard the posts up to this number.
        self._training_thread = threading.get_ident()
        self._last_move = -1, 0.0
        self._stopped_at = math.inf
        self._worked_at = 0.0  # The training thread was last seen outside a collective at this time.
        self.stop_incident: Incident | None = None  # This is the first posted incident that stops the run.
        self.lost: str | None = None  # This says why a rank or the store has gone.
        self.has_signed_off = False  # This rank no longer uses the store.
        self.is_store_gone = False
        self.is_stuck = False  # Another thread has seen this one wait for some seconds for an answer of the store.
        self.peer_has_left = False  # This is true if a rank posted that reason itself.
        self.host: Progress | None = None  # This is rank 0's last known progress, kept in case the store goes.
        self.finished: dict[int, Progress] = {}  # These ranks finished without knowing where the others were.
        #: This is called once if the run was stopped and the training thread has not come back to raise.
        self.unblock: Callable[[], None] | None = None
        self.tasks: list[Callable[[], None]] = []

    @property
    def over(self) -> bool:
        """Whether the run is known to be over. The store is then left alone, because its host is about to exit."""
        return self.stop_incident is not None or self.lost is not None

    @property
    def rank_0_listens(self) -> bool:
        return self.lost is None and 0 not in self.finished

    def run(self) -> None:
        while not self._stopping.wait(self.interval):
            self.measure_idle()
            try:
                if not self.over:
                    self.beat()
                    self.listen()
                    if self._rank and self._progress.idle > 1 and not self.over:
                        self.host = self.channel.peek("progress/0")
            except RuntimeError:
                self.note_store_gone()
            self._do_tasks()
            if self.stop_incident is not None and self._progress.state == "running":
                self._free_training_thread()

    def measure_idle(self) -> None:
        if self._progress.moves != self._last_move[0]:
            self._last_move = self._progress.moves, time.monotonic()
        self._progress.idle = time.monotonic() - self._last_move[1]

    def note_store_gone(self) -> None:
        self.is_store_gone = True
        self.lost = self.lost or "the store that rank 0 or the launcher hosts has gone"
        self.cut_off()

    def _do_tasks(self) -> None:
        """No variable may hold a task between beats, since that would keep a finished loop alive."""
        for task in list(self.tasks):
            with self._errors.tolerated("do a job of the heartbeat"):
                task()

    def beat(self) -> None:
        """Publish this rank's progress. A task that waits for long must call this, or its rank looks silent."""
        self._progress.beat += 1
        self._progress.collectives = self._count_collectives()
        self.channel.put_latest(f"progress/{self._rank}", replace(self._progress))

    def training_stack(self) -> Stack:
        top = sys._current_frames().get(self._training_thread)
        return stack_of(walk_stack(top)) if top else ()

    def _free_training_thread(self) -> None:
        now = time.monotonic()
        waits = waits_for_peers(self.training_stack(), self._progress.is_computing)
        may_be_blocked = waits or self._progress.is_in_loop
        if now > self._stopped_at + _ABORT_AFTER and may_be_blocked and self.unblock is not None:
            threading.Thread(target=self.unblock, daemon=True).start()  # An abort may itself hang.
            self.unblock = None
        if not waits:
            self._worked_at = now
        if now > max(self._stopped_at, self._worked_at) + self.GRACE:
            self.end_process()

    def end_process(self, others: Iterable[int] = ()) -> NoReturn:
        """Say the last words, kill the processes ``others``, and exit."""
        try:
            self.before_exit()
        finally:
            end_process(others)

    def stop(self) -> None:
        if not self._stopping.is_set():
            self._stopping.set()
            self.join(3 * BRIEF_WAIT)  # It stays in a request for ever if the store's host has frozen.
            if not (self.over or self.is_alive()):
                with suppress(RuntimeError):
                    self._progress.collectives = self._count_collectives()
                    self.channel.put(f"progress/{self._rank}", replace(self._progress))
                    self._sign_off()
            self.channel.remove_latest()

    def _sign_off(self) -> None:
        self.before_sign_off()
        self.has_signed_off = True
        self.channel.store.add("signed off", 1)

    def signed_off(self) -> int:
        """How many ranks no longer use the store."""
        return self.channel.store.add("signed off", 0)

    def post(self, news: Incident | str | HostLeaves | tuple[int, Progress], written: bool = False) -> int:
        """Tell every rank of an incident, why this rank is leaving, or where it finished. Return the post's number."""
        number = self.channel.store.add("posts", 1)
        if written:
            self.mark_written(number)
        self.channel.put(f"post/{number}", news)
        return number

    def mark_written(self, number: int) -> None:
        self.channel.store.set(f"written/{number}", "")

    def written(self, number: int) -> bool:
        return self.channel.store.check([f"written/{number}"])

    def skip_earlier_posts(self) -> None:
        """A launcher's store outlives its ranks, so it may hold the posts of an earlier attempt."""
        with self._lock:
            self.last_post = self.channel.store.add("posts", 0)

    def listen(self) -> None:
        with self._lock:
            while not self.over and (news := self.channel.peek(f"post/{self.last_post + 1}")) is not None:
                self.last_post += 1
                if isinstance(news, str):
                    self.lost = news
                    self.peer_has_left = True
                elif isinstance(news, HostLeaves):
                    self.host = news.progress
                    self.lost = "rank 0 has exited"
                elif isinstance(news, tuple):
                    self.finished = self.finished | dict([news])
                else:
                    self._receive_incident(news)
                if self.over:
                    self._sign_off()
                if isinstance(news, HostLeaves) and self._rank:
                    self.cut_off()

    def _receive_incident(self, incident: Incident) -> None:
        if self._rank == 0 and not self.written(self.last_post):
            self.record(incident)
            self.mark_written(self.last_post)
        self.hear(incident)
        if incident.action == "raise":
            self.channel.wait(lambda: self.written(self.last_post), BRIEF_WAIT)
            self._stopped_at = time.monotonic()
            self.stop_incident = incident
