"""Hands the watch from one monitor to the next, so that a job of several ranks is never without one.

A *call* is one ``fit``, ``test`` or ``guard`` block. The first has a start-up monitor, whose ranks have not met. Each
loop then brings a monitor of its own, which all ranks make together. On several ranks that one lasts until the next
loop, or until the process group is destroyed, the process exits or the run fails.
"""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Mapping
from functools import partial
from types import TracebackType
from typing import Any

import torch.distributed as dist

from lightning_nanwatch.comm import shutdown
from lightning_nanwatch.comm.channel import can_reach_ranks
from lightning_nanwatch.comm.rank_group import Placement
from lightning_nanwatch.compat.collective_counts import count_afresh, forget_counts
from lightning_nanwatch.compat.distributed import SET_DEFAULT_GROUP
from lightning_nanwatch.job import verdict
from lightning_nanwatch.job.monitor import Monitor
from lightning_nanwatch.job.plan import JobPlan
from lightning_nanwatch.records.folders import Folders
from lightning_nanwatch.records.incident import NanWatchError
from lightning_nanwatch.records.internal_errors import InternalErrors
from lightning_nanwatch.records.options import Options
from lightning_nanwatch.records.progress import Progress
from lightning_nanwatch.utils.patches import Patches


class Call:
    """``monitor`` changes when the call's loop begins."""

    def __init__(self, monitor: Monitor, may_last: bool) -> None:
        self.monitor = monitor
        self.may_last = may_last
        self.thread = threading.get_ident()


class Job:
    """A process has one."""

    def __init__(self) -> None:
        self._monitors: list[Monitor] = []
        self._calls: list[Call] = []
        self._shared: Monitor | None = None  # This is the one of several ranks, which outlives its call.
        self._has_compared = False  # The ranks of this process group have compared their settings.
        self._can_last: bool | None = None
        self._end_loop: Callable[[BaseException | None], None] | None = None

    def _start(self, monitor: Monitor, plan: JobPlan) -> None:
        self._monitors = [*(each for each in self._monitors if not each.is_closed), monitor]
        monitor.start(plan, partial(self._moves_beside, monitor))

    def _moves_beside(self, monitor: Monitor) -> int:
        return sum(each.group.progress.moves for each in self._monitors if each is not monitor)

    def _live(self) -> Monitor | None:
        return None if self._shared is None or self._shared.is_closed else self._shared

    def _is_in_a_shared_loop(self) -> bool:
        return (shared := self._live()) is not None and shared.group.progress.is_in_loop

    def watch(self, placement: Placement, plan: JobPlan, folders: Folders) -> Monitor:
        """Return the monitor for the time before a loop. It makes no rank wait."""
        if placement.world_size > 1 and (shared := self._live()) is not None:
            if not shared.group.heartbeat.over:
                shared.adopt(plan)
                return shared
            self._leave(may_meet_again=False)
        monitor = Monitor(placement, Progress(phase="start-up", is_in_loop=False), plan, folders)
        self._start(monitor, plan)
        if placement.world_size > 1:
            self._share(monitor)
            monitor.connect()
        return monitor

    def watch_before_call(self, placement: Placement, plan: JobPlan, folders: Folders) -> None:
        """Begin to watch ranks that have a process group already."""
        if self._live() is None and self._install():
            self.watch(placement, plan, folders)

    def begin(self, placement: Placement, plan: JobPlan, folders: Folders, may_last: bool) -> Call | None:
        """Begin a call. One that is made from inside a loop of several ranks is left to that loop's monitor."""
        if placement.world_size > 1 and self._is_in_a_shared_loop():
            return None
        verdict.forget()
        self._calls.append(call := Call(self.watch(placement, plan, folders), may_last))
        return call

    def stand_back(self) -> None:
        """A run without the pack begins, so the ``hang_timeout`` of an earlier one no longer holds."""
        if (shared := self._live()) is not None and not self._calls:
            shared.adopt(JobPlan(Options()))

    def compare_settings(self, monitor: Monitor, of_loop: Mapping[str, object]) -> None:
        if monitor.group.world_size > 1 and not self._has_compared:
            self._has_compared = True
            monitor.compare_settings(of_loop)

    def enter_loop(
        self, placement: Placement, progress: Progress, plan: JobPlan, folders: Folders
    ) -> tuple[Call, bool]:
        """Return the loop's call, and whether that was begun here and so ends with the loop. This is collective."""
        is_shared = placement.world_size > 1
        is_nested = is_shared and self._is_in_a_shared_loop()
        call = self._call_awaiting_loop(is_shared)
        earlier = None if call is None else call.monitor
        monitor = Monitor(placement, progress, plan, folders)
        if is_shared and not is_nested:
            earlier = self._live()
            self._share(monitor)
        if earlier is not None:
            self._hand_over(earlier, monitor)
        if is_shared and not is_nested:
            count_afresh()
        self._start(monitor, plan)
        monitor.record.write_now()
        if call is not None:
            call.monitor = monitor
            return call, False
        verdict.forget()
        self._calls.append(call := Call(monitor, may_last=not is_nested))
        return call, True

    def _call_awaiting_loop(self, is_shared: bool) -> Call | None:
        call = next((each for each in reversed(self._calls) if each.thread == threading.get_ident()), None)
        if call is None or call.monitor.group.progress.is_in_loop:
            return None
        return call if (call.monitor.group.world_size > 1) == is_shared else None

    def _hand_over(self, earlier: Monitor, monitor: Monitor) -> None:
        for each in self._calls:
            if each.monitor is earlier:
                each.monitor = monitor
        earlier.close()
        if not earlier.group.progress.finished:
            monitor.group.errors.go_on_from(earlier.group.errors)
        if earlier.responder.folder != monitor.responder.folder:
            earlier.record.retire()

    def finish(self, call: Call) -> None:
        """End a call that has returned."""
        self._calls.remove(call)
        monitor = call.monitor
        if monitor.is_closed:
            return
        if any(each.monitor is monitor for each in self._calls):
            return monitor.enter("teardown")
        monitor.finish()
        if not (call.may_last and monitor is self._shared and can_reach_ranks() and self._install()):
            monitor.close(lambda: shutdown.leave_after_the_run(monitor.group, may_meet_again=False))

    def fail(self, call: Call, error: BaseException) -> NanWatchError | None:
        """End a call that has raised. Return the stop that another rank has ordered, if that is the reason."""
        self._calls.remove(call)
        stop = self._fail(call.monitor, error)
        if stop is not None and stop.incident.kind == "exception":  # The run ends as it would without the pack.
            error.args = (f"{error}\nNanWatch: this error is only an effect of {stop}", *error.args[1:])
            return None
        return stop

    def leave_process(self, error: BaseException | None) -> None:
        """The process is about to end, perhaps on an exception."""
        if error is None:
            self._leave(may_meet_again=False)
        elif (monitor := self._live()) is not None:
            self._fail(monitor, error)

    def _fail(self, monitor: Monitor, error: BaseException) -> NanWatchError | None:
        if monitor.is_closed:
            return None
        stop = None
        try:
            stop = monitor.explain(error)
        finally:
            monitor.fail(stop or error)
        return stop

    def end_with_process(self, end_loop: Callable[[BaseException | None], None] | None) -> None:
        """Have a loop that no block encloses end with the process group or the process, and ahead of its monitor.

        ``end_loop`` gets the exception that is on its way, if there is one. It may be called more than once.
        """
        self._end_loop = end_loop
        self._install()

    def _share(self, monitor: Monitor) -> None:
        self._shared = monitor
        self._install()

    def _install(self) -> bool:
        """Hook into the ends of the process group and of the process, for good. Return whether that has worked."""
        if self._can_last is None:
            self._can_last = False
            with InternalErrors().tolerated("watch the time between runs"):
                Patches().wrap(dist.distributed_c10d, SET_DEFAULT_GROUP, self._set_default_group)
                Patches().wrap(sys, "excepthook", self._uncaught)
                atexit.register(self._exit)
                self._can_last = True
        return self._can_last

    def _set_default_group(self, original: Callable[[Any], None], group: Any) -> None:
        if group is None:
            self._has_compared = False
            self._end_open_loop(sys.exc_info()[1])
            if not self._is_in_a_shared_loop():
                self._leave(may_meet_again=True)
            forget_counts()
        original(group)

    def _end_open_loop(self, error: BaseException | None) -> None:
        if self._end_loop is not None:
            with InternalErrors().tolerated("end the watch"):
                self._end_loop(error)

    def _exit(self) -> None:
        self._end_open_loop(None)
        self._leave(may_meet_again=False)

    def _leave(self, may_meet_again: bool) -> None:
        if (monitor := self._live()) is not None:
            with monitor.group.errors.tolerated("end the watch"):
                if not any(each.monitor is monitor for each in self._calls) or monitor.group.progress.finished:
                    monitor.finish()
                monitor.close(lambda: shutdown.leave_after_the_run(monitor.group, may_meet_again))

    def _uncaught(
        self, original: Callable[..., None], kind: type, error: BaseException, traceback: TracebackType | None
    ) -> None:
        try:
            if not hasattr(sys, "ps1"):  # An interactive session goes on.
                self._end_open_loop(error)
                self.leave_process(error)
        finally:
            original(kind, error, traceback)
            verdict.after_traceback()

    def forget_in_child(self) -> None:
        """A forked child has none of its parent's threads. It keeps their objects, so that no connection is closed."""
        _inherited.append((self._monitors, self._calls))
        self._monitors = []
        self._calls = []
        self._shared = None


_inherited: list[object] = []
job = Job()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=job.forget_in_child)
