"""One run on one rank, from its first check to its last.

The loop's adapter wraps its whole run in ``run_loop``, and each epoch, batch and evaluation in the method of that name.
The session keeps the rank's progress, tells the checks what happens, and hands each update to the engine.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from torch.optim import Optimizer

from lightning_nanwatch.capture.step import MicroBatch, Step
from lightning_nanwatch.capture.step_watcher import StepWatcher
from lightning_nanwatch.capture.update_gate import UpdateGate
from lightning_nanwatch.comm import shutdown
from lightning_nanwatch.comm.heartbeat import BRIEF_WAIT
from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.comm.waiting import is_communication_error
from lightning_nanwatch.engine.check import Check, Checks, Context
from lightning_nanwatch.engine.decision import Action
from lightning_nanwatch.engine.engine import Engine
from lightning_nanwatch.engine.logged_values import LoggedValues
from lightning_nanwatch.engine.loop import Loop
from lightning_nanwatch.engine.policy import Policy
from lightning_nanwatch.engine.responder import Responder
from lightning_nanwatch.engine.rollback import Rollback
from lightning_nanwatch.engine.settings import Settings
from lightning_nanwatch.records.console import logger
from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident, NanWatchError
from lightning_nanwatch.records.internal_errors import RankLostError, is_device_error
from lightning_nanwatch.utils.batches import UnreadableBatchError, batch_size, map_tensors
from lightning_nanwatch.utils.patches import Patches
from lightning_nanwatch.utils.random_state import RandomState

T = TypeVar("T")
_LAST_WAIT = 5.0  # A rank that has finished waits this many seconds for the others' results.


@dataclass(frozen=True)
class CheckSpec:
    """How to make the checks of one folder, and what to tell the user if that fails."""

    name: str
    build: Callable[[Context], Sequence[Check]]
    if_left_out: str


class Session:
    """Every rank must create its session at the same time. Closing ``patches`` undoes all that it has changed."""

    def __init__(self, loop: Loop, settings: Settings, patches: Patches) -> None:
        self._loop = loop
        self.group = RankGroup(loop.placement(), loop.progress(), patches)
        self._responder = Responder(self.group, settings, loop.logging.folders)
        self.context = Context(loop, self.group, settings, self._responder, patches)
        self._checks = Checks([], self.group.errors)
        self._is_off, self._dataloader_idx = False, 0

    def run_loop(self, run: Callable[[], T], specs: Sequence[CheckSpec], connect: Callable[["Session"], None]) -> T:
        """Call ``run`` with these checks on. In a fit, ``connect`` routes the loop's steps through this session."""
        with self.running(specs, connect):
            return run()

    @contextmanager
    def running(self, specs: Sequence[CheckSpec], connect: Callable[["Session"], None]) -> Iterator[None]:
        """Do the same for a block."""
        try:
            self._open(specs, connect)
            yield
            together = self._finish()
        except BaseException as error:
            stop = self._explain(error)
            self._close(stop or error, BRIEF_WAIT)
            if stop is not None:
                raise stop from None
            raise
        self._close(None, BRIEF_WAIT if together else 0)

    def _open(self, specs: Sequence[CheckSpec], connect: Callable[["Session"], None]) -> None:
        context, group = self.context, self.group
        with group.errors.tolerated("note the model's plain attributes"):
            context.bundles.note_start()
        if self._loop.stage == "fit":
            self._is_off = not self._follow_steps(connect)
            if self._is_off:
                return
            if self._loop.support.reduced and group.rank == 0:
                logger.warning(f"NanWatch is reduced: {self._loop.support.reduced}.")
        checks, rollback = self._build(specs), None
        actions = {check.response.action for check in checks if check.response is not None}
        if actions & {Action.SKIP, Action.ROLL_BACK}:
            checks.append(LoggedValues(context))
        if Action.ROLL_BACK in actions:
            checks.append(rollback := Rollback(context))
        self._checks = Checks(checks, group.errors)
        self._engine = Engine(context, self._checks, Policy(context, rollback))
        if self._responder.reporter is not None:
            self._responder.reporter.sinks += [check.recorded for check in self._checks.overriding["recorded"]]
        self.emit("start")
        group.end_round()

    def _follow_steps(self, connect: Callable[["Session"], None]) -> bool:
        """Return whether every rank can follow the training steps. This is collective."""
        context, group, is_ready = self.context, self.group, False
        with group.errors.tolerated("follow this model's steps", "This run is not guarded, and nothing is checked."):
            context.watcher = StepWatcher(self._loop, group, self, context.patches)
            self.gate = UpdateGate(context.watcher, group.progress, self, context.patches)
            connect(self)
            is_ready = True
        return all(group.gather("the set-up", lambda: is_ready).values())

    def _build(self, specs: Sequence[CheckSpec]) -> list[Check]:
        """Make the checks. One that cannot be made on some rank is left out on all of them. This is collective."""
        made: dict[str, Sequence[Check]] = {}
        for spec in specs:
            with self.group.errors.tolerated(f"set up {spec.name}", spec.if_left_out):
                made[spec.name] = spec.build(self.context)
        everywhere = set.intersection(*self.group.gather("the checks", lambda: set(made)).values())
        for name in made.keys() - everywhere:
            Checks(made.pop(name), self.group.errors).emit("close", None)
        return [check for checks in made.values() for check in checks]

    def _finish(self) -> bool:
        """Collect the last results, and return whether all ranks finished together."""
        group, deadline = self.group, time.monotonic() + _LAST_WAIT
        group.progress.enter("end of run")
        self.emit("loop_end", deadline)
        together = group.try_barrier("end", max(deadline - time.monotonic(), 0.5))
        group.mailbox.close(not group.heartbeat.over)
        with group.alone(not together), suppress(RankLostError):
            if together:
                self.emit("all_finished")
            if not self._is_off:
                self._engine.stop_on_pending()
        return together

    def _explain(self, error: BaseException) -> NanWatchError | None:
        """Return the stop that another rank has ordered, if that is why a collective failed here."""
        if isinstance(error, NanWatchError):
            return None
        heartbeat = self.group.heartbeat
        with suppress(RuntimeError):
            heartbeat.listen()
        if heartbeat.stop_incident is not None and is_communication_error(error):
            return NanWatchError(heartbeat.stop_incident)
        self.group.errors.device_is_lost |= is_device_error(error)
        self.emit("failed", error)
        shutdown.announce(self.group, f"rank {self.group.rank} has stopped with {type(error).__name__}")
        return None

    def _close(self, error: BaseException | None, seconds: float) -> None:
        try:
            self.group.mailbox.close(not self.group.heartbeat.over)
            self.emit("release_findings")
            self.emit("close", error)
            self._responder.close()
        finally:
            self._is_off = True  # Other code may have kept one of our wrappers.
            shutdown.leave(self.group, isinstance(error, NanWatchError), seconds)

    def is_watching(self) -> bool:
        return not self._is_off and self._loop.is_active()

    def emit(self, hook: str, *args: Any) -> None:
        self._checks.emit(hook, *args)

    def epoch(self, run: Callable[[], None], number: int) -> None:
        if not self.is_watching():
            return run()
        self.begin_epoch(number)
        run()
        self.end_epoch()

    def begin_epoch(self, number: int) -> None:
        self.group.progress.begin_pass(self._loop.global_step, number)
        self.emit("epoch_start")

    def end_epoch(self) -> None:
        self.group.progress.enter("end of epoch")
        self.emit("epoch_end")
        if not self._is_off:
            self.context.watcher.forget_loaders()
        if self._responder.reporter is not None:
            self._responder.reporter.flush()

    def batch(self, run: Callable[..., None], *args: Any) -> None:
        """Wrap all that the loop does for one batch, beginning with fetching it."""
        if not self.is_watching():
            return run(*args)
        watcher, progress = self.context.watcher, self.group.progress
        progress.advance(False, self.group.collectives_made())
        progress.needs_peers |= watcher.automatic and progress.exchanges == 0
        self.emit("fetch")
        exchanges, watcher.in_batch = progress.exchanges, True
        try:
            run(*args)
        finally:
            watcher.in_batch = False
        if not watcher.automatic or watcher.steps_locally:
            progress.needs_peers = progress.exchanges > exchanges
        if not self.gate.updates and self._checks.guard is not None:
            with self.group.errors.tolerated("look for updates that are made by hand"):
                self._checks.guard.no_update_yet()
        watcher.release_batches()

    def evaluation(self, run: Callable[[], T], is_sanity_check: bool) -> T:
        if not self.is_watching():
            return run()
        progress = self.group.progress
        progress.is_sanity_check = is_sanity_check
        self.emit("evaluation_start")
        stage, batch_idx = progress.stage, progress.batch_idx
        progress.stage, progress.step = "test" if self._loop.stage == "test" else "validate", self._loop.global_step
        progress.enter("evaluation")
        result = run()
        progress.batch_idx = None
        progress.enter("end of evaluation")
        self.emit("evaluation_end")
        progress.stage, progress.batch_idx = stage, batch_idx
        return result

    def evaluation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        self.group.raise_if_stopped()
        self.group.progress.batch_idx = batch_idx
        self.group.progress.enter("evaluation")
        self._dataloader_idx = dataloader_idx
        self.emit("evaluation_batch_start", batch, batch_idx, dataloader_idx)

    def evaluation_step(self, original: Callable[..., T], batch: Any, *arguments: Any) -> T:
        """Wrap the user's validation or test step, and note what is needed to rerun it."""
        if self.is_watching() and not isinstance(batch, Iterator):
            with self.group.errors.tolerated("note an evaluation's batch"), suppress(UnreadableBatchError):
                loader, drawn = self._loop.data.drawn_in_evaluation(self._dataloader_idx)
                self.context.evaluation_batch = MicroBatch(
                    map_tensors(batch, lambda _, tensor: tensor),  # The step may take items out of its containers.
                    self.group.progress.batch_idx or 0,
                    arguments,
                    batch_size(batch, len(drawn)),
                    False,
                    RandomState.take(self.group.device),
                    {"": drawn} if drawn else {},
                    {"": loader},
                    str(self._dataloader_idx) if self._loop.data.evaluation_loaders()[1:] else None,
                )
        return original(batch, *arguments)

    def evaluation_batch_end(self, output: Any, batch: Any) -> None:
        self.emit("evaluation_batch_end", output, batch)
        self.context.evaluation_batch = None

    def judge_backward(self, step: Step) -> None:
        self._engine.run_step(step, at_backward=True)

    def send_early(self, step: Step) -> None:
        self._engine.send_early(step)

    def judge_update(self, step: Step, exchange: bool) -> None:
        (self._engine.run_step if exchange else self._engine.run_own_update)(step)
        if step.dropped:
            self.emit("dropped", step)

    def allows_side_update(self, optimizer: Optimizer) -> bool:
        return self._engine.run_side_update(optimizer).action is Action.APPLY

    def stop_unskippable(self, optimizer: Optimizer) -> None:
        name = type(optimizer).__name__
        evidence = Evidence(
            limit=f"not skipped: this is the first step of a new {name}, which cannot be left out whole",
            state="the update was not made",
        )
        summary = "A dropped step cannot be skipped"
        self._responder.abort(Incident("nonfinite", summary, [self.group.rank], evidence=evidence))
