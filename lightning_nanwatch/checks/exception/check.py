"""Reports an exception before it leaves the loop, because the launcher then ends the other ranks."""

from contextlib import suppress
from dataclasses import replace
from traceback import walk_tb

from typing_extensions import override

from lightning_nanwatch.capture.drawn_indices import failed_fetch
from lightning_nanwatch.capture.optimizers import reduced_parameters
from lightning_nanwatch.capture.step import MicroBatch
from lightning_nanwatch.capture.step_watcher import StepWatcher
from lightning_nanwatch.checks.exception import search, traps
from lightning_nanwatch.checks.exception.judge import Raised, exception
from lightning_nanwatch.comm.heartbeat import BRIEF_WAIT
from lightning_nanwatch.comm.waiting import is_communication_error
from lightning_nanwatch.engine.check import Check, Context
from lightning_nanwatch.records.internal_errors import DeviceLostError

_PLACES = {StepWatcher.training_step.__code__: "forward", StepWatcher.backward.__code__: "backward"}


class ExceptionCheck(Check):
    """The ranks that have raised find each other through the store, and the first of them reports for all."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        ddp = context.watcher.tap.ddp if self.loop.stage == "fit" else None
        self._parameters = [] if ddp is None else list(reduced_parameters(ddp))

    @override
    def failed(self, error: BaseException) -> None:
        group = self.group
        if self.context.failure_is_explained or group.heartbeat.over or not self._is_of_the_program(error):
            return
        raised, micro = self._locate(error)
        raised = replace(raised, known=traps.of_reducer(error, self._parameters))
        group.progress.enter("diagnosis")
        everyone = group.gather_available("exception", raised)
        if raised.place == "hook" and len(everyone) == group.world_size and not raised.known:
            return  # Every rank's own traceback says all that is known.
        if is_reporter := group.claim("exception"):
            self.responder.first_finding(exception(everyone, group.world_size))
        with group.alone(), group.errors.tolerated("find the sample behind an exception"), suppress(DeviceLostError):
            raised = self._search(raised, error, micro)
        everyone = self._collect(raised, everyone)
        if is_reporter:
            self.responder.tell(exception(everyone, group.world_size))
        else:
            group.channel.wait(lambda: group.heartbeat.over, BRIEF_WAIT, interruptible=False)

    def _is_of_the_program(self, error: BaseException) -> bool:
        """False for an interrupt, an exit, and an error that only shows that another rank has gone."""
        is_from_a_peer = self.group.world_size > 1 and is_communication_error(error)
        return isinstance(error, Exception) and self.loop.is_active() and not is_from_a_peer

    def _locate(self, error: BaseException) -> tuple[Raised, MicroBatch | None]:
        """Say in which part of the loop the error was raised, and for which batch."""
        if failed_fetch(error) is not None:
            self.group.progress.step = self.loop.global_step  # The step that needed this batch has not begun.
            last = self.group.progress.batch_idx
            return Raised.of(error, "loader", None if last is None else last + 1), None
        if (micro := self.context.evaluation_batch) is not None:
            return Raised.of(error, "forward", micro.batch_idx), micro
        places = [_PLACES[frame.f_code] for frame, _ in walk_tb(error.__traceback__) if frame.f_code in _PLACES]
        step = self.context.watcher.step if self.loop.stage == "fit" else None
        if step is None or not (places or self.group.errors.device_is_lost):
            return Raised.of(error, "hook"), None
        micro = step.micro_batches[-1]
        return Raised.of(error, places[-1] if places else "forward", micro.batch_idx), micro

    def _search(self, raised: Raised, error: BaseException, micro: MicroBatch | None) -> Raised:
        if (fetch := failed_fetch(error)) is not None:
            return search.in_loader(self.context, raised, *fetch)
        if micro is None or raised.known:
            return raised
        return search.in_step(self.context, raised, error, micro, micro is not self.context.evaluation_batch)

    def _collect(self, own: Raised, everyone: dict[int, Raised]) -> dict[int, Raised]:
        """Return what the searches of all ranks that have raised have found."""
        group, channel = self.group, self.group.channel
        keys = [f"exception searched/{rank}" for rank in everyone]
        group.gather_available("exception searched", own, seconds=0)
        with suppress(RuntimeError):  # The store may have gone with rank 0.
            seconds = self.context.settings.diagnosis.seconds
            channel.wait(lambda: group.heartbeat.over or channel.store.check(keys), seconds, interruptible=False)
        return everyone | group.gather_available("exception searched", own, seconds=0)
