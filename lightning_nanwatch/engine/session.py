"""One run on one rank, from its first check to its last.

The loop's adapter wraps its whole run in ``run_loop``, and each epoch, batch and evaluation in the method of that name.
The session keeps the rank's progress, emits the events, and hands each update to the engine.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from lightning_nanwatch.capture import collective_tap
from lightning_nanwatch.capture.events import (
    CollectiveComing,
    EpochEnded,
    EpochStarted,
    EvaluationBatchEnded,
    EvaluationBatchStarted,
    EvaluationEnded,
    EvaluationStarted,
    Events,
    Failed,
    FetchStarted,
    FindingsDue,
    HeartbeatCame,
    IncidentWritten,
    LoopEnded,
    RunStarted,
    UpdateQueued,
    WeightsNeeded,
)
from lightning_nanwatch.capture.loop import Framework, Loop
from lightning_nanwatch.capture.recorder import Recorder
from lightning_nanwatch.capture.step import MicroBatch, Step
from lightning_nanwatch.capture.update import Action, Decision, Update
from lightning_nanwatch.capture.update_gate import UpdateGate
from lightning_nanwatch.capture.view import Phase
from lightning_nanwatch.engine.bundles import Bundles
from lightning_nanwatch.engine.capabilities import Evaluation, Metrics
from lightning_nanwatch.engine.check import Check, Guard
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.engine.engine import Engine
from lightning_nanwatch.engine.saving import before_saving
from lightning_nanwatch.job.life import job
from lightning_nanwatch.job.plan import JobPlan
from lightning_nanwatch.liveness.history import History
from lightning_nanwatch.records.console import logger
from lightning_nanwatch.records.damage import Damage
from lightning_nanwatch.records.finding import Finding
from lightning_nanwatch.records.incident import NanWatchError
from lightning_nanwatch.records.internal_errors import RankLostError, is_device_error
from lightning_nanwatch.records.options import Options
from lightning_nanwatch.records.progress import Progress
from lightning_nanwatch.records.tally import Tally
from lightning_nanwatch.utils.batches import UnreadableBatchError, batch_size, own_containers
from lightning_nanwatch.utils.patches import Patches
from lightning_nanwatch.utils.random_state import RandomState

T = TypeVar("T")
_LAST_WAIT = 5.0  # A rank that has finished waits this many seconds for the others' results.


@dataclass(frozen=True)
class Plan:
    """What one run is watched for."""

    of_job: JobPlan
    checks: Mapping[type[Check], Options]  # Each check has the options of the callback that has turned it on.


class Session:
    """Every rank must create its session at the same time. Closing ``patches`` undoes all that it has changed.

    In a fit, ``recorder`` and ``gate`` exist once ``connect`` is called.
    """

    def __init__(self, loop: Loop, plan: Plan, patches: Patches, tally: Tally | None = None) -> None:
        self._loop = loop
        self._plan = plan
        progress = Progress(step=loop.global_step, epoch=loop.first_epoch)
        self._call, self._ends_call = job.enter_loop(loop.placement, progress, plan.of_job, loop.folders)
        self._monitor = self._call.monitor
        self.group = group = self._monitor.group
        self.events = Events(group.errors)
        self._responder = responder = self._monitor.responder
        bundles = Bundles(loop, group, responder, plan.of_job.options.max_bundles)
        self.context = Context(
            plan.of_job.options, loop, group, responder, self.events, patches, bundles, tally or Tally(), Damage()
        )
        self._checks: list[Check] = []
        self._is_closed = False
        patches.callback(self._close, None)  # The adapter may fail before it runs the loop.
        self._is_off = False
        self._evaluation_batch: MicroBatch | None = None
        self._dataloader_idx = 0

    def run_loop(self, run: Callable[[], T], connect: Callable[[], None]) -> T:
        """Call ``run`` with the checks on. In a fit, ``connect`` routes the loop's steps through this session."""
        with self.running(connect):
            return run()

    @contextmanager
    def running(self, connect: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Do the same for a block."""
        try:
            self.open(connect)
            yield
        except BaseException as error:
            if (stop := self.fail(error)) is not None:
                raise stop from None
            raise
        self.finish()

    def finish(self) -> None:
        """End a run that has returned.

        Raises:
            NanWatchError: If its last results stop it.
        """
        try:
            self._collect_results()
        except BaseException as error:
            if (stop := self.fail(error)) is not None:
                raise stop from None
            raise
        self._close(None)

    def fail(self, error: BaseException) -> NanWatchError | None:
        """End a run that has raised. Return the stop that another rank has ordered, if that is the reason."""
        stop = None
        self._keep_sigterm_local()
        try:
            if not is_device_error(error):  # After one of those, NCCL leaves too little time.
                self.events.emit(UpdateQueued())
                self.events.emit(FindingsDue())
            stop = self._monitor.explain(error, partial(self.events.emit, Failed(error, self._evaluation_batch)))
        finally:
            self._close(stop or error)
        return stop

    def _keep_sigterm_local(self) -> None:
        if (framework := self._loop.find(Framework)) is not None:
            with self.group.errors.tolerated("prepare for SIGTERM"):
                framework.keep_sigterm_local()

    def open(self, connect: Callable[[], None]) -> None:
        """Turn the checks on. This is collective, and must be followed by ``finish`` or ``fail``."""
        loop = self._loop
        group = self.group
        with group.errors.tolerated("note the model's plain attributes"):
            self.context.bundles.note_start()
        if loop.stage == "fit" and not self._follow_steps(connect):
            self._is_off = True
            return
        if loop.stage == "fit" and loop.support.reduced and group.rank == 0:
            logger.warning(f"NanWatch is reduced: {loop.support.reduced}.")
        history = self._lend_loop_to_monitor()
        job.compare_settings(self._monitor, {})
        self._checks = self._build_checks()
        may_drop = any(
            each.response and each.response.action in (Action.SKIP, Action.ROLL_BACK) for each in self._checks
        )
        for subscriber in [*self._checks, history, may_drop and loop.find(Metrics)]:
            if subscriber:
                self.events.add(subscriber)
        self._engine = Engine(self.context, self._checks, self.recorder if loop.stage == "fit" else None)
        self.events.respond = self._respond
        self._responder.stop_on_pending = self._engine.stop_on_pending
        self._while_running(self._responder.before_stop, self._keep_sigterm_local)
        self._while_running(self._responder.sinks, lambda incident: self.events.emit(IncidentWritten(incident)))
        self._while_running(group.heartbeat.tasks, partial(self.events.emit, HeartbeatCame()))
        if group.world_size > 1:
            announce = collective_tap.before_each(lambda *call: self.events.emit(CollectiveComing(*call)))
            self.context.patches.enter_context(announce)
        if loop.stage == "fit":
            with group.errors.tolerated("see torch.save coming", "The weights are not checked before it."):
                before_saving(self.context.patches, self._announce_save)
        self.events.emit(RunStarted())
        group.end_round()

    def _announce_save(self) -> None:
        if self.is_watching() and self.recorder.timeline.phase not in (Phase.BACKWARD, Phase.JUDGING, Phase.RERUN):
            self.events.emit(WeightsNeeded())

    def _follow_steps(self, connect: Callable[[], None]) -> bool:
        """Return whether every rank can follow the training steps. This is collective."""
        group = self.group
        patches = self.context.patches
        is_ready = False
        with group.errors.tolerated("follow this model's steps", "This run is not guarded, and nothing is checked."):
            self.recorder = Recorder(self._loop, group, self.events, self, patches)
            self.gate = UpdateGate(self.recorder, group.progress, self._responder.abort, patches)
            self._loop.capabilities.append(self.recorder.view)
            connect()
            is_ready = True
        return all(group.gather("the set-up", lambda: is_ready).values())

    def _while_running(self, functions: list[Any], function: Callable[..., None]) -> None:
        """The monitor outlives the loop, and must not keep it alive."""
        functions.append(function)
        self.context.patches.callback(functions.remove, function)

    def _lend_loop_to_monitor(self) -> History | None:
        patches = self.context.patches
        history = self._monitor.history
        if history is not None:
            with self.group.errors.tolerated("name the collectives of this loop"):
                history.follow(self._loop, patches, (Session.run_loop.__code__, Session.batch.__code__))
            self._loop.capabilities.append(history)
        if self._monitor.watchdog is not None:
            self._monitor.watchdog.follow(self._loop, patches, Session.run_loop.__name__)
        return history

    def _build_checks(self) -> list[Check]:
        """A check that cannot be made on some rank is left out on all of them. This is collective."""
        made: dict[int, Check] = {}
        for number, (kind, options) in enumerate(self._plan.checks.items()):
            context = replace(self.context, options=options)
            with self.group.errors.tolerated(f"set up {kind.__name__}", kind.if_left_out):
                if kind.applies(context):
                    made[number] = kind(context)
        everywhere = set.intersection(*self.group.gather("the checks", lambda: set(made)).values())
        for number in made.keys() - everywhere:
            self._close_check(made.pop(number), None)
        return list(made.values())

    def _respond(self, check: Check, event: object, found: Iterable[Finding]) -> None:
        if isinstance(event, Failed):
            for finding in found:
                self._responder.explain_exit(finding)
        else:
            self._engine.respond(check, found)

    def _collect_results(self) -> None:
        group = self.group
        deadline = time.monotonic() + _LAST_WAIT
        group.progress.enter("end of run")
        self._monitor.record.publish()
        self.events.emit(UpdateQueued())
        self.events.emit(LoopEnded(deadline))
        together = group.try_barrier("end", max(deadline - time.monotonic(), 0.5))
        group.mailbox.close(not group.heartbeat.over)
        if not self._is_off:
            with group.alone(not together), suppress(RankLostError):
                if together:
                    self._engine.finish_together()
                self._engine.stop_on_pending()

    def _close(self, error: BaseException | None) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        monitor = self._monitor
        try:
            self.events.emit(UpdateQueued())
            self.group.mailbox.close(not self.group.heartbeat.over)
            self.events.emit(FindingsDue())
            if error is not None:
                monitor.ending.note_own(error)
            for check in self._checks:
                self._close_check(check, error)
            with self.group.errors.tolerated("keep the run's history"):
                self.context.tally.settle()
        finally:
            self._is_off = True  # Other code may have kept one of our wrappers.
            if error is None:
                monitor.leave_loop(self._loop.global_step)
            else:
                monitor.fail(error)
            if self._ends_call:
                job.finish(self._call)

    def _close_check(self, check: Check, error: BaseException | None) -> None:
        with self.group.errors.tolerated(f"close {type(check).__name__}"):
            check.close(error)

    def is_watching(self) -> bool:
        return not self._is_off and self._loop.is_active()

    def send_row(self, step: Step, reduced_norm: Tensor | None) -> None:
        self._engine.catch_up()
        self._engine.rows.send(step, reduced_norm)

    def catch_up(self) -> None:
        self._engine.catch_up()

    def decide(self, update: Update) -> Decision:
        return self._engine.decide(update)

    def epoch(self, run: Callable[[], None], number: int) -> None:
        if not self.is_watching():
            return run()
        self.begin_epoch(number)
        run()
        self.end_epoch()

    def begin_epoch(self, number: int) -> None:
        self.group.progress.begin_pass(self._loop.global_step, number)
        self.events.emit(EpochStarted())

    def end_epoch(self) -> None:
        self.events.emit(UpdateQueued())
        self.group.progress.enter("end of epoch")
        self.events.emit(EpochEnded())
        if not self._is_off:
            self.recorder.forget_loaders()
        if self._responder.reporter is not None:
            self._responder.reporter.flush()

    def batch(self, run: Callable[..., None], *args: Any) -> None:
        """Wrap all that the loop does for one batch, beginning with fetching it."""
        if not self.is_watching():
            return run(*args)
        recorder = self.recorder
        progress = self.group.progress
        is_automatic = self._loop.style.automatic
        progress.advance(False, self.group.collectives_made())
        progress.needs_peers |= is_automatic and progress.exchanges == 0
        self.before_batch()
        exchanges = progress.exchanges
        recorder.timeline.call_in(Phase.BATCH, run, *args)
        if not is_automatic or recorder.view.updates.are_local:
            progress.needs_peers = progress.exchanges > exchanges
        self.after_batch()

    def before_batch(self) -> None:
        if self._monitor.record.wants_device_memory:
            self._read_device_memory()
        self.events.emit(FetchStarted())

    def after_batch(self) -> None:
        self.catch_up()
        if not self.gate.updates and any(isinstance(check, Guard) for check in self._checks):
            with self.group.errors.tolerated("look for updates that are made by hand"):
                self.recorder.look_for_updates_by_hand()
        self.recorder.release_batches()

    def _read_device_memory(self) -> None:
        with self.group.errors.tolerated("read the device's memory"):
            self._monitor.record.read_device_memory()

    def evaluation(self, run: Callable[[], T], is_sanity_check: bool) -> T:
        if not self.is_watching():
            return run()
        progress = self.group.progress
        progress.is_sanity_check = is_sanity_check
        self.events.emit(EvaluationStarted())
        before = progress.stage, progress.batch_idx
        progress.stage = "test" if self._loop.stage == "test" else "validate"
        progress.step = self._loop.global_step
        progress.evaluations += 1
        progress.evaluation_batches = 0
        progress.evaluation_length = 0
        progress.enter("evaluation")
        result = run()
        progress.is_in_evaluation_batch = False
        progress.batch_idx = None
        progress.enter("end of evaluation")
        self.events.emit(EvaluationEnded())
        progress.stage, progress.batch_idx = before
        return result

    def evaluation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        self.group.raise_if_stopped()
        progress = self.group.progress
        if progress.evaluation_batches == 0 and (evaluation := self._loop.find(Evaluation)) is not None:
            length = sum(batches for _, batches in evaluation.loaders())
            progress.evaluation_length = int(length) if math.isfinite(length) else 0
        progress.evaluation_batches += 1
        progress.is_in_evaluation_batch = True
        progress.batch_idx = batch_idx
        progress.enter("evaluation")
        if self._monitor.record.wants_device_memory:
            self._read_device_memory()
        self._dataloader_idx = dataloader_idx
        self.events.emit(EvaluationBatchStarted(batch, batch_idx, dataloader_idx))

    def evaluation_step(self, original: Callable[..., T], batch: Any, *arguments: Any) -> T:
        """Wrap the user's validation or test step, and note what is needed to rerun it."""
        if self.is_watching() and not isinstance(batch, Iterator):
            with self.group.errors.tolerated("note an evaluation's batch"), suppress(UnreadableBatchError):
                evaluation = self._loop.get(Evaluation)
                loader, drawn = evaluation.drawn(self._dataloader_idx)
                self._evaluation_batch = MicroBatch(
                    own_containers(batch),
                    self.group.progress.batch_idx or 0,
                    arguments,
                    batch_size(batch, len(drawn)),
                    False,
                    RandomState.take(self.group.device),
                    {"": drawn} if drawn else {},
                    {"": loader},
                    str(self._dataloader_idx) if evaluation.loaders()[1:] else None,
                )
        return original(batch, *arguments)

    def evaluation_batch_end(self, output: Any, batch: Any) -> None:
        self.group.progress.is_in_evaluation_batch = False
        self.events.emit(EvaluationBatchEnded(output, batch, self._evaluation_batch))
        self._evaluation_batch = None
