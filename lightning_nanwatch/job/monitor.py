"""The services that one group of ranks has, in a loop and outside it."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count

from lightning_nanwatch.comm import shutdown
from lightning_nanwatch.comm.heartbeat import BRIEF_WAIT
from lightning_nanwatch.comm.rank_group import Placement, RankGroup
from lightning_nanwatch.comm.roll_call import RollCall
from lightning_nanwatch.comm.waiting import is_communication_error
from lightning_nanwatch.job.ending import Ending
from lightning_nanwatch.job.plan import JobPlan
from lightning_nanwatch.job.record import RecordKeeper
from lightning_nanwatch.job.settings import Settings, different_settings, own_settings, shared_gpu
from lightning_nanwatch.job.shared_writes import SharedWrites
from lightning_nanwatch.liveness.history import History
from lightning_nanwatch.liveness.watchdog import Watchdog
from lightning_nanwatch.records.folders import Folders
from lightning_nanwatch.records.incident import Incident, NanWatchError
from lightning_nanwatch.records.internal_errors import is_device_error
from lightning_nanwatch.records.options import Options
from lightning_nanwatch.records.progress import Progress
from lightning_nanwatch.reporting.responder import Responder
from lightning_nanwatch.utils.patches import Patches

_TICKS = 4  # The record's thread wakes this often in a second.
_REPORTING = 30.0  # A rank's own waits for a report may take this many seconds, and are no hang.
_CONNECT_AFTER = 3.0  # A rank signs in at a rendezvous that has taken this many seconds.


class Monitor:
    """It keeps nothing of the user's alive, because it may last until the process exits.

    Creating a loop's monitor is collective, and the monitor before it watches that wait. Close that one, and then call
    ``start``, since both wrap the same functions.
    """

    def __init__(self, placement: Placement, progress: Progress, plan: JobPlan, folders: Folders) -> None:
        self._patches = Patches()
        self._explain_outside = plan.explain
        self.is_closed = False
        self.group = group = RankGroup(placement, progress, self._patches, meets=progress.is_in_loop)
        self.responder = Responder(group, plan.options, folders, plan.asks_for_curves)
        self.history: History | None = None
        self.watchdog: Watchdog | None = None
        self._roll_call: RollCall | None = None
        self._post_settings: Callable[..., None] | None = None
        self.record = RecordKeeper(group, self.responder, self._is_stalled)
        self.ending = Ending(group, self.responder, self.record, self._open_warning)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_record, name="nanwatch-record", daemon=True)

    def start(self, plan: JobPlan, other_moves: Callable[[], int]) -> None:
        """``other_moves`` counts the moves of this process's other monitors."""
        group = self.group
        if plan.watchdog is not None:
            self._watch(plan, other_moves)
        if group.is_cut_off:
            patience = _CONNECT_AFTER if self.watchdog is None else min(_CONNECT_AFTER, self.watchdog.timeout / 4)
            self._roll_call = RollCall(group, patience)
        group.heartbeat.before_exit = self.ending.before_exit
        group.heartbeat.tasks.append(self._on_heartbeat)
        self._thread.start()

    def _watch(self, plan: JobPlan, other_moves: Callable[[], int]) -> None:
        """Each part works without the others."""
        group = self.group
        responder = self.responder
        if group.world_size > 1:
            with group.errors.tolerated("keep a history of collectives", "Hangs are reported without it."):
                self.history = History(group, self._patches, plan.purpose_reader)
            if responder.wants("shared_write"):
                with group.errors.tolerated("follow torch.save"):
                    SharedWrites(group, responder, self._patches)
            self._post_settings = responder.topic("the settings", self._judge_settings, lambda each: each.summary)
        if responder.wants("hang") and plan.watchdog is not None:
            with group.errors.tolerated("set up the watchdog", "Hangs are not reported."):
                self.watchdog = Watchdog(group, responder, plan.watchdog, self.history, other_moves, self._patches)

    def _is_stalled(self) -> bool:
        return self.watchdog is not None and self.watchdog.is_stalled and self.group.progress.idle > 1

    def _open_warning(self) -> Incident | None:
        return None if self.watchdog is None else self.watchdog.reports.open_warning

    def _keep_record(self) -> None:
        for tick in count(1):
            if self._closing.wait(1 / _TICKS):
                return
            if self.record.is_due:
                self.record.write()
            if self.watchdog is not None and tick % _TICKS == 0:
                with self.group.errors.tolerated("watch the store"):
                    self.watchdog.check_store()
                if self.group.heartbeat.is_stuck:
                    self.record.write_now()

    def _on_heartbeat(self) -> None:
        self._rest_if_idle()
        self._share_folders()
        self.ending.note_posted()

    def _share_folders(self) -> None:
        """Before a loop, the other ranks take rank 0's folder from the store."""
        group = self.group
        is_before_loop = not group.progress.is_in_loop and group.progress.phase in ("start-up", "rendezvous", "setup")
        if not is_before_loop or group.is_cut_off or group.heartbeat.over:
            return
        with suppress(RuntimeError):
            shared = group.heartbeat.channel.peek("folders")
            if group.rank == 0 and shared != self.responder.folders:
                group.heartbeat.channel.put("folders", self.responder.folders)
            elif group.rank and shared is not None:
                self.responder.use_folders(shared)

    def _rest_if_idle(self) -> None:
        is_stalled = self.watchdog is not None and self.watchdog.is_stalled
        with suppress(RuntimeError):
            self.group.heartbeat.channel.rest(self.group.progress.state == "finished" and not is_stalled)

    def connect(self) -> None:
        """Call this once the process group exists."""
        if self._roll_call is not None:
            self._roll_call.update()

    def adopt(self, plan: JobPlan) -> None:
        """Take the options of a later call."""
        self._explain_outside = plan.explain or self._explain_outside
        self.responder.use_options(plan.options)
        if self.watchdog is not None:
            self.watchdog.use_options(plan.watchdog or Options())

    def use_folders(self, folders: Folders) -> None:
        """On rank 0, move to the folder of a call's loggers. A warning that is still open keeps it where it is."""
        if folders != self.responder.folders and self._open_warning() is None:
            if folders.incidents != self.responder.folder:
                self.record.retire()
            self.responder.close()
            self.responder.use_folders(folders)
        self._share_folders()

    def compare_settings(self, of_loop: Mapping[str, object]) -> None:
        group = self.group
        placement = group.placement
        if self._post_settings is not None and not group.is_cut_off:
            numbers = group.rank, placement.local_rank, placement.node_rank
            self._post_settings(lambda: own_settings(group.own.host, group.device, numbers, of_loop))

    def _judge_settings(self, ranks: dict[int, Settings]) -> Incident | None:
        incident = shared_gpu(ranks) or different_settings(ranks)
        return None if incident is None else replace(incident, stage="setup")

    def enter(self, phase: str, state: str = "running") -> None:
        """Note a change outside a loop, and let the other ranks and the record know at once."""
        group = self.group
        progress = group.progress
        is_new_state = progress.state != state
        progress.state = state
        progress.allowance = 0.0
        progress.is_waiting = False
        progress.idle = 0.0
        progress.enter(phase)
        if state == "running":
            self._rest_if_idle()
        if not group.heartbeat.over:
            with suppress(RuntimeError):
                group.heartbeat.beat()
        if is_new_state:
            self.record.write_now()

    def leave_loop(self, step: int) -> None:
        """Go on watching after a loop that has returned."""
        progress = self.group.progress
        self.group.mailbox.unsubscribe_all()
        if self.watchdog is not None:
            self.watchdog.close(None)
        self.responder.close()
        progress.finished = True
        progress.is_in_loop = False
        progress.stage = "teardown"
        progress.step = step
        progress.batch_idx = None
        progress.indices = []
        self.enter("teardown")

    def finish(self) -> None:
        """Note that the last call has returned."""
        if self.ending.has_come or self.group.progress.state == "finished":
            return
        if self.watchdog is not None and self.group.progress.state == "running":
            self.watchdog.close(None)
        self.enter("between runs", "finished")
        with suppress(RuntimeError):
            self.group.heartbeat.channel.rest(True)

    def explain(self, error: BaseException, in_loop: Callable[[], None] | None = None) -> NanWatchError | None:
        """Report an exception, or return the stop that another rank has ordered if that is why a collective failed."""
        group = self.group
        heartbeat = group.heartbeat
        if isinstance(error, NanWatchError):
            return None
        self.connect()
        self._share_folders()
        try:
            heartbeat.listen()
        except RuntimeError:
            heartbeat.note_store_gone()
        if heartbeat.stop_incident is not None and is_communication_error(error):
            return NanWatchError(heartbeat.stop_incident)
        self.record.publish("failed")
        group.errors.device_is_lost |= is_device_error(error)
        with group.errors.tolerated("report an exception"):
            if in_loop is not None:
                in_loop()
            elif self._explain_outside is not None:
                group.progress.allowance = _REPORTING
                group.mailbox.collect()
                for finding in self._explain_outside(group, error):
                    self.responder.explain_exit(finding)
        if self.watchdog is not None:
            with group.errors.tolerated("report a failed collective"):
                self.watchdog.explain(error)
        shutdown.announce(group, f"rank {group.rank} has stopped with {type(error).__name__}")
        return None

    def fail(self, error: BaseException) -> None:
        """Close after a run that has ended on this exception."""
        try:
            self.ending.note_own(error)
            if self.watchdog is not None:
                self.watchdog.close(error)
        finally:
            self.close(lambda: shutdown.leave(self.group, isinstance(error, NanWatchError), BRIEF_WAIT))

    def close(self, leave: Callable[[], None] = lambda: None) -> None:
        """``leave`` ends this rank's use of the store. It is not needed if all ranks go on to another monitor."""
        if self.is_closed:
            return
        self.is_closed = True
        group = self.group
        try:
            group.mailbox.close(not group.heartbeat.over)
            if self.watchdog is not None and not self.ending.has_come:
                self.watchdog.close(None)
            self.responder.close()
            leave()
            self.ending.note_posted()
            if self.record.outcome is not None and group.rank == 0:
                self.record.write_now()  # The other ranks have published their last rows by now.
        finally:
            self._closing.set()
            self._thread.join(BRIEF_WAIT)
            group.heartbeat.stop()
            group.mailbox.unsubscribe_all()
            self._patches.close()
