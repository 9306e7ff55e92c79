"""Reports an exception before it leaves the loop, because the launcher then ends the other ranks."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from traceback import walk_tb

from lightning_nanwatch.capture.drawn_indices import failed_fetch
from lightning_nanwatch.capture.events import Failed, on_event
from lightning_nanwatch.capture.recorder import Recorder
from lightning_nanwatch.capture.step import MicroBatch
from lightning_nanwatch.checks.exception import search, traps
from lightning_nanwatch.checks.exception.judge import Raised, exception
from lightning_nanwatch.comm.waiting import is_communication_error
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.finding import Finding
from lightning_nanwatch.records.internal_errors import DeviceLostError

_PLACES = {
    Recorder.forward.__code__: "forward",
    Recorder.call_model.__code__: "forward",
    Recorder.backward.__code__: "backward",
}


class ExceptionCheck(Check):
    """The ranks that have raised find each other through the store, and the first of them reports for all."""

    requires = ()
    kind = "exception"

    def __init__(self, context: Context) -> None:
        super().__init__(replace(context, reruns_model=True))

    @on_event
    def _explain(self, event: Failed) -> Iterator[Finding]:
        group = self.group
        if self.responder.exit_is_explained or group.heartbeat.over or not self._is_of_the_program(event.error):
            return
        raised, micro = self._locate(event)
        parameters = list(self.view.tap.expected_parameters) if self.loop.stage == "fit" else []
        raised = replace(raised, known=traps.of_ddp(event.error, parameters))
        group.progress.enter("diagnosis")
        is_certain = raised.place != "hook" or raised.known is not None or group.errors.device_is_lost
        is_reporter = group.claim("exception")
        if is_reporter and is_certain:  # This comes before any wait, because the process may be aborted at once.
            yield Finding(exception({group.rank: raised}, group.world_size), is_provisional=True)
        everyone = group.gather_available("exception", raised)
        if len(everyone) == group.world_size and not is_certain:
            return  # Every rank's own traceback says all that is known.
        if is_reporter and (len(everyone) > 1 or not is_certain):
            yield Finding(exception(everyone, group.world_size), is_provisional=True)
        with group.alone(), group.errors.tolerated("find the sample behind an exception"), suppress(DeviceLostError):
            raised = self._search(raised, event, micro)
        everyone |= group.gather_available("search", raised, self.context.options.diagnosis_timeout, everyone)
        yield Finding(exception(everyone, group.world_size), is_duplicate=not is_reporter)

    def _is_of_the_program(self, error: BaseException) -> bool:
        """False for an interrupt, an exit, and an error that only shows that another rank has gone."""
        is_from_a_peer = self.group.world_size > 1 and is_communication_error(error)
        return isinstance(error, Exception) and self.loop.is_active() and not is_from_a_peer

    def _locate(self, event: Failed) -> tuple[Raised, MicroBatch | None]:
        """Say in which part of the loop the error was raised, and for which batch."""
        error = event.error
        if failed_fetch(error) is not None:
            self.group.progress.step = self.loop.global_step  # The step that needed this batch has not begun.
            last = self.group.progress.batch_idx
            return Raised.of(error, "loader", None if last is None else last + 1), None
        if (micro := event.evaluation_batch) is not None:
            return Raised.of(error, "forward", micro.batch_idx), micro
        places = [_PLACES[frame.f_code] for frame, _ in walk_tb(error.__traceback__) if frame.f_code in _PLACES]
        step = self.view.step if self.loop.stage == "fit" else None
        if step is None or not (places or self.group.errors.device_is_lost):
            return Raised.of(error, "hook"), None
        micro = step.micro_batches[-1]
        return Raised.of(error, places[-1] if places else "forward", micro.batch_idx), micro

    def _search(self, raised: Raised, event: Failed, micro: MicroBatch | None) -> Raised:
        if (fetch := failed_fetch(event.error)) is not None:
            return search.in_loader(self.context, raised, *fetch)
        if micro is None or raised.known:
            return raised
        return search.in_step(self.context, raised, event.error, micro, is_training=event.evaluation_batch is None)
