"""One run of a trainer on one rank, shared by all of the pack's callbacks.

Lifecycle: the first of them makes it in ``setup``. It opens when the trainer starts its loop, and closes when that
loop ends or raises. In between it passes each event to every callback's monitor, and makes the one exchange a step.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_nanwatch.capture.drawn_indices import Loaders
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.step_row import COLUMNS, SWITCHES, row_of
from lightning_nanwatch.capture.step_watcher import StepWatcher
from lightning_nanwatch.capture.update_gate import UpdateGate
from lightning_nanwatch.checks.nonfinite.judge import unskippable_update
from lightning_nanwatch.checks.nonfinite.updates import UpdateGuard
from lightning_nanwatch.comm.exchange import Exchange
from lightning_nanwatch.comm.heartbeat import BRIEF_WAIT
from lightning_nanwatch.comm.rank_group import Run
from lightning_nanwatch.engine.check import HOOKS, Monitor
from lightning_nanwatch.engine.responder import Responder, Rules, incident_folder
from lightning_nanwatch.engine.rollback import Rollback, RollbackSettings
from lightning_nanwatch.engine.snapshot_monitor import SnapshotMonitor
from lightning_nanwatch.records.console import logger
from lightning_nanwatch.records.damaged_table import damaged_table
from lightning_nanwatch.records.incident import Incident, NanWatchError
from lightning_nanwatch.records.internal_errors import RankLostError
from lightning_nanwatch.records.table import Table
from lightning_nanwatch.records.tally import Tally
from lightning_nanwatch.trainer import loops
from lightning_nanwatch.utils.patches import Patches

if TYPE_CHECKING:
    from lightning_nanwatch.callbacks.base import PackCallback, Part

_LAST_WAIT = 5.0  # seconds for which a rank that has finished waits for the others' results


class Session:
    """Args:
    callbacks: The pack's callbacks in the trainer's list.
    parts: The parts that they amount to, in the order in which they judge.
    """

    def __init__(self, trainer: Any, callbacks: Sequence["PackCallback"], parts: Sequence["Part"]) -> None:
        self._trainer, self._leader, self._parts = trainer, callbacks[0], parts
        self._rules = Rules.of(*([k for c in callbacks for k in getattr(c.rules, n)] for n in ("silence", "fatal")))
        folders = {callback.dirpath for callback in callbacks} - {None}
        if len(folders) > 1:
            raise ValueError(f"The callbacks share one incident log, but were given several `dirpath`s: {folders}.")
        self._dirpath = next(iter(folders), None)
        self.fitting = trainer.state.fn == "fit"
        self.monitors: list[Monitor] = []
        self._judges: list[Monitor] = []
        self._by_hook: dict[str, list[Callable[..., None]]] = {}
        self.rollback_settings, self.tally = RollbackSettings(), Tally()  # the guard puts its own here
        self._rollback: Rollback | None = None
        #: The guard puts itself here. It is asked about every update that does not directly follow an exchange.
        self.guard: UpdateGuard | None = None
        self._is_off = False
        #: Undone at teardown, or after every callback's ``on_exception``.
        self.lasting = Patches()
        self.loaders = Loaders(trainer, self.lasting)
        loops.around_run(trainer, self.lasting, self._run)
        self.lasting.wrap(trainer.strategy, "on_exception", self._on_exception)
        for part in parts:
            part._prepare(trainer, self.lasting)

    def _on_exception(self, original: Callable[..., None], *args: Any) -> None:
        self.lasting.close()
        original(*args)

    def rollback(self) -> Rollback:
        """The run's one keeper of snapshots. It exists only if a monitor asks for it as that monitor is made."""
        if self._rollback is None:
            self._rollback = Rollback(self.run, self.watcher, self.responder, self.rollback_settings, self.tally)
        return self._rollback

    @property
    def awaits_rollback(self) -> bool:
        """Whether this rank has gone back alone, so that its weights differ until the others follow."""
        return self._rollback is not None and self._rollback.went_alone

    def is_watching(self) -> bool:
        """False while the ``Tuner`` has swapped the callbacks out for its trial steps, and if set-up has failed."""
        return self._leader in self._trainer.callbacks and not self._is_off

    def each(self, hook: str, *args: Any) -> None:
        for method in self._by_hook.get(hook, ()):
            self._call(method, *args)

    def _call(self, method: Callable[..., None], *args: Any) -> None:
        try:
            method(*args)
        except Exception:
            with self.run.errors.tolerated(f"finish {method.__qualname__}"):
                raise

    def _enlist(self, monitors: list[Monitor]) -> None:
        self.monitors += monitors
        self._judges += [monitor for monitor in monitors if type(monitor).judge is not Monitor.judge]
        for monitor in monitors:
            for hook in HOOKS:
                if getattr(type(monitor), hook) is not getattr(Monitor, hook):
                    self._by_hook.setdefault(hook, []).append(getattr(monitor, hook))

    def _run(self, loop: Callable[[], Any]) -> Any:
        with Patches() as patches:
            self.run = Run(self._trainer, patches)
            self.responder = Responder(self.run, self._rules, incident_folder(self.run, self._dirpath))
            try:
                self._open(patches)
                result = loop()
                together = self._finish()
            except BaseException as error:
                verdict = self._explain(error)
                self._close(verdict or error)
                if verdict is not None:
                    raise verdict from None
                raise
            self._close(None, BRIEF_WAIT if together else 0)
            return result

    def _open(self, patches: Patches) -> None:
        run = self.run
        if self.fitting and not self._watch_steps(patches):
            self._is_off = True
            return
        loops.around_evaluation(self._trainer, patches, self._evaluation)
        self._make_monitors()
        if run.support.reduced and self.fitting and run.trainer.is_global_zero:
            logger.warning(f"NanWatch is reduced: {run.support.reduced}.")
        if self.fitting:
            columns = [*COLUMNS, *(column for monitor in self.monitors for column in monitor.columns)]
            switches = [*SWITCHES, "stop", *(switch for monitor in self.monitors for switch in monitor.switches)]
            self._exchange = Exchange(columns, switches, run.rank, run.world_size, run.device, self.watcher.measuring)
        self.each("start")
        run.part()

    def _watch_steps(self, patches: Patches) -> bool:
        """Collective. Returns whether every rank can follow the training steps."""
        run, is_ready = self.run, False
        with run.errors.tolerated("follow this model's steps", "This run is not guarded, and nothing is checked."):
            self.watcher = StepWatcher(run, self.loaders, self)
            self._gate = UpdateGate(run, self.watcher, self)
            loops.around_epoch(self._trainer, patches, self._epoch)
            loops.around_batch(self._trainer, patches, self._batch)
            is_ready = True
        return all(run.gather("the set-up", lambda: is_ready).values())

    def _make_monitors(self) -> None:
        """Collective. A check that cannot be set up on some rank is left out on all of them."""
        made: dict[int, list[Monitor]] = {}
        for index, part in enumerate(self._parts):
            try:
                made[index] = part._monitors(self)
            except Exception:
                if part._changes_training:
                    raise
                with self.run.errors.tolerated(f"set up {type(part).__name__}", part._if_left_out):
                    raise
        if self._rollback is not None:
            made[len(self._parts)] = [SnapshotMonitor(self, self._rollback)]
        everywhere = set.intersection(*self.run.gather("the checks", lambda: set(made)).values())
        for index, monitors in made.items():
            if index in everywhere:
                self._enlist(monitors)
            else:
                for monitor in monitors:
                    self._call(monitor.close, None)

    def _finish(self) -> bool:
        """Collect the last results. Returns whether all ranks finished together."""
        run, deadline = self.run, time.monotonic() + _LAST_WAIT
        run.progress.enter("end of run")
        self.each("loop_end", deadline)
        together = run.meet("end", max(deadline - time.monotonic(), 0.5))
        run.mailbox.close(not run.heartbeat.over)
        with run.alone(not together), suppress(RankLostError):
            if together:
                self.each("last_meeting")
            if (incident := self._pending_stop()) is not None:
                self.responder.report(incident)
        return together

    def _pending_stop(self) -> Incident | None:
        """Collective. The incident of a fatal kind that a comparison through the mailbox has found, if any."""
        found = self.run.gather("a fatal finding", lambda: self.responder.pending_stop)
        self.responder.pending_stop = None
        return next(filter(None, found.values()), None)

    def _explain(self, error: BaseException) -> NanWatchError | None:
        """The verdict of another rank, if that is why a collective failed here. The user's own errors stay."""
        if isinstance(error, NanWatchError):
            return None
        run = self.run
        with suppress(RuntimeError):
            run.heartbeat.listen()
        if run.heartbeat.stop_incident is not None and run.is_communication_error(error):
            return NanWatchError(run.heartbeat.stop_incident)
        self.each("failed", error)
        run.tell(f"rank {run.rank} has stopped with {type(error).__name__}")
        return None

    def _close(self, error: BaseException | None, patience: float = BRIEF_WAIT) -> None:
        try:
            self.run.mailbox.close(not self.run.heartbeat.over)
            self.each("close", error)
            self.responder.close()
        finally:
            self.monitors, self._judges, self._by_hook, self._rollback, self.guard = [], [], {}, None, None
            self.run.leave(isinstance(error, NanWatchError), patience)

    def _epoch(self, loop: Callable[..., None], *args: Any) -> None:
        if not self.is_watching():
            return loop(*args)
        self.run.progress.begin_pass(self._trainer.global_step, self._trainer.current_epoch)
        self.each("epoch_start")
        loop(*args)
        self.run.progress.enter("end of epoch")
        self.each("epoch_end")
        if self.responder.reporter is not None:
            self.responder.reporter.flush()

    def _batch(self, advance: Callable[..., None], *args: Any) -> None:
        if not self.is_watching():
            return advance(*args)
        run, watcher, progress = self.run, self.watcher, self.run.progress
        progress.advance(False, run.collectives_made())
        progress.needs_peers |= watcher.automatic and progress.exchanges == 0
        self.each("fetch")
        exchanges, watcher.in_batch = progress.exchanges, True
        try:
            advance(*args)
        finally:
            watcher.in_batch = False
        if not watcher.automatic or watcher.steps_locally:
            progress.needs_peers = progress.exchanges > exchanges
        if not self._gate.updates and self.guard is not None:
            self._call(self.guard.look_for_updates_by_hand)
        watcher.release_batches()

    def _evaluation(self, loop: Callable[[], Any]) -> Any:
        if not self.is_watching():
            return loop()
        progress = self.run.progress
        self.each("evaluation_start")
        stage, batch_idx = progress.stage, progress.batch_idx
        progress.stage, progress.step = "test" if self._trainer.testing else "validate", self._trainer.global_step
        progress.enter("evaluation")
        result = loop()
        progress.batch_idx = None
        progress.enter("end of evaluation")
        self.each("evaluation_end")
        progress.stage, progress.batch_idx = stage, batch_idx
        return result

    def on_batch_start(self, step: Step) -> None:
        self.each("batch_start", step)

    def on_batch_end(self, step: Step, loss: Tensor | None) -> None:
        self.each("batch_end", step, loss)

    def on_backward_start(self, step: Step) -> None:
        self.each("backward_start", step)

    def on_synchronised_backward(self, step: Step) -> None:
        self._exchange_rows(step, at_backward=True)

    def on_update(self, step: Step, exchange: bool) -> None:
        if exchange:
            self._exchange_rows(step, at_backward=False)
        elif self.guard is not None:
            self.guard.judge_update(step)

    def on_side_update(self, optimizer: Any) -> bool:
        return self.guard is None or self.guard.allows_side_update(optimizer)

    def on_unskippable(self, optimizer: Any) -> None:
        self.responder.abort(unskippable_update(type(optimizer).__name__, self.run.rank))

    def _exchange_rows(self, step: Step, at_backward: bool) -> None:
        run = self.run
        row = row_of(run, self.watcher, step, at_backward)
        row["stop"] = self.responder.pending_stop is not None
        self.each("measure", step, row)
        table, invalid = self._exchange(row)
        run.progress.exchanges += 1
        step.exchanges += 1
        run.check()
        if invalid:
            seen = run.gather_available("invalid rows", invalid)
            self.responder.abort(damaged_table(seen, run.world_size))
            return None if self.guard is None or at_backward else self.guard.judge_update(step)
        try:
            run.mailbox.collect_replies()
            self._judge(step, table)
        finally:
            run.part()

    def _judge(self, step: Step, table: Table) -> None:
        if table.high("stop") and (incident := self._pending_stop()) is not None:
            self.watcher.drop(step)
            self.responder.report(incident)
        step.series, was_dropped = int(table["optimizer"][0]), step.dropped
        self.each("exchanged", step, table)
        if table.low("dropped") or step.dropped != was_dropped:
            return
        is_whole = not (table.high("unmeasured") or table.high("dropped"))
        for monitor in self._judges:
            if is_whole or monitor.judges_every_table:
                self._call(monitor.judge, step, table)
                if step.suspect or step.dropped != was_dropped:
                    break
