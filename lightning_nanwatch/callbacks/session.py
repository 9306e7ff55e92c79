"""One run of a trainer on one rank, shared by all of the pack's callbacks.

Lifecycle: the first of them makes it in ``setup``. It opens when the trainer starts its loop, and closes when that
loop ends or raises. In between it passes each event to every callback's monitor, and makes the one exchange a step.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_nanwatch.callbacks.monitor import HOOKS, Monitor
from lightning_nanwatch.callbacks.snapshot_monitor import SnapshotMonitor
from lightning_nanwatch.checks.exchange import damaged_table
from lightning_nanwatch.checks.sharding import stopped_alone
from lightning_nanwatch.policy.responder import Responder, Rules, incident_folder
from lightning_nanwatch.policy.rollback import Rollback, RollbackSettings
from lightning_nanwatch.records.incident import NanWatchError
from lightning_nanwatch.records.own_failure import say
from lightning_nanwatch.records.tally import Tally
from lightning_nanwatch.runtime import loops
from lightning_nanwatch.runtime.exchange import Exchange, Row
from lightning_nanwatch.runtime.loaders import Loaders
from lightning_nanwatch.runtime.patches import Patches
from lightning_nanwatch.runtime.run import Run
from lightning_nanwatch.runtime.step import Step
from lightning_nanwatch.runtime.step_watcher import StepWatcher
from lightning_nanwatch.runtime.update_gate import COLUMNS, UpdateGate

if TYPE_CHECKING:
    from lightning_nanwatch.callbacks.base import PackCallback, Part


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
        self._by_hook: dict[str, list[Callable[..., None]]] = {}
        self.rollback_settings, self.tally = RollbackSettings(), Tally()  # the guard puts its own here
        self._rollback: Rollback | None = None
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

    def is_watching(self) -> bool:
        """False while the ``Tuner`` has swapped the callbacks out for its trial steps."""
        return self._leader in self._trainer.callbacks

    def each(self, hook: str, *args: Any) -> None:
        for method in self._by_hook.get(hook, ()):
            self._call(method, *args)

    def _call(self, method: Callable[..., None], *args: Any) -> None:
        try:
            method(*args)
        except Exception:
            with self.run.failures.tolerated(f"finish {method.__qualname__}"):
                raise

    def _enlist(self, monitors: list[Monitor]) -> None:
        self.monitors += monitors
        for monitor in monitors:
            for hook in HOOKS:
                if getattr(type(monitor), hook) is not getattr(Monitor, hook):
                    self._by_hook.setdefault(hook, []).append(getattr(monitor, hook))

    def _run(self, loop: Callable[[], Any]) -> Any:
        with Patches() as patches:
            self.run = Run(self._trainer, patches)
            self.responder = Responder(self.run, self._rules, incident_folder(self.run, self._dirpath))
            self.run.roll_call.on_stopping_alone = lambda ranks: self.responder.abort(stopped_alone(ranks))
            try:
                self._open(patches)
                result = loop()
            except BaseException as error:
                verdict = self._explain(error)
                self._close(verdict or error)
                if verdict is not None:
                    raise verdict from None
                raise
            self._close(None)
            return result

    def _open(self, patches: Patches) -> None:
        run = self.run
        if self.fitting:
            self.watcher = StepWatcher(run, self.loaders, self)
            UpdateGate(run, self.watcher, self.on_update)
            loops.around_epoch(self._trainer, patches, self._epoch)
            loops.around_batch(self._trainer, patches, self._batch)
        loops.around_evaluation(self._trainer, patches, self._evaluation)
        for part in self._parts:
            self._enlist(part._monitors(self))
        if self._rollback is not None:
            self._enlist([SnapshotMonitor(self, self._rollback)])
        if run.support.reduced and self.fitting and run.trainer.is_global_zero:
            say(f"NanWatch is reduced: {run.support.reduced}.")
        columns = [column for monitor in self.monitors for column in monitor.columns]
        self._exchange = Exchange([*COLUMNS, *columns], run.rank, run.world_size, run.device)
        self.each("start")

    def _explain(self, error: BaseException) -> NanWatchError | None:
        """The verdict of another rank, if that is why a collective failed here. The user's own errors stay."""
        if isinstance(error, NanWatchError):
            return None
        run = self.run
        with suppress(RuntimeError):
            run.pulse.listen()
        if run.pulse.verdict is not None and run.is_communication_error(error):
            return NanWatchError(run.pulse.verdict)
        self.each("failed", error)
        run.tell(f"rank {run.rank} has stopped with {type(error).__name__}")
        return None

    def _close(self, error: BaseException | None) -> None:
        try:
            self.each("close", error)
            if self.responder.reporter is not None:
                self.responder.reporter.close()
        finally:
            self.monitors, self._by_hook, self._rollback = [], {}, None
            self.run.leave(after_report=isinstance(error, NanWatchError))

    def _epoch(self, loop: Callable[..., None], *args: Any) -> None:
        if not self.is_watching():
            return loop(*args)
        self.run.progress.begin_pass(self._trainer.global_step, self._trainer.current_epoch)
        self.each("epoch_start")
        loop(*args)
        self.run.progress.ending = True
        self.run.progress.enter("end of epoch")
        self.each("data_end")
        self.each("epoch_end")
        if self.responder.reporter is not None:
            self.responder.reporter.flush()

    def _batch(self, advance: Callable[..., None], *args: Any) -> None:
        self.run.progress.fetches += 1
        advance(*args)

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

    def on_update(self, step: Step, row: Row) -> None:
        self.each("measure", step, row)
        table, invalid = self._exchange(row)
        self.run.check()
        if invalid:
            seen = self.run.compare_notes("invalid rows", invalid)
            return self.responder.abort(damaged_table(seen, self.run.world_size))
        for judge in self._by_hook.get("judge", ()):
            self._call(judge, step, table)
            if step.dropped:
                break
