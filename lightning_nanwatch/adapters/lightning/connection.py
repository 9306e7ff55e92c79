"""Routes a ``Trainer``'s run through a ``Session``.

Lightning's own methods are wrapped because its callback hooks do not reach every rank. A rank with no validation batch
skips them, a resumed epoch has no start, and a spawned rank never sees ``on_exception``.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_nanwatch.adapters.lightning.data import TrainerData, evaluation_loop
from lightning_nanwatch.adapters.lightning.loop import TrainerLoop
from lightning_nanwatch.capture.events import EpochResultsLogged
from lightning_nanwatch.engine.session import Plan, Session
from lightning_nanwatch.records.tally import Tally
from lightning_nanwatch.utils.patches import Patches


class Connection:
    """Create it in a callback's ``setup``, and close ``patches`` in its ``teardown``.

    ``session`` exists while the trainer's loop runs, which is from when the strategy has been set up and a checkpoint
    restored until just before they are torn down. ``tally`` is called at its start.
    """

    def __init__(self, trainer: Trainer, callback: object, plan: Plan, tally: Callable[[], Tally]) -> None:
        self._trainer = trainer
        self._callback = callback
        self._plan = plan
        self._tally = tally
        self.session: Session | None = None
        self.patches = Patches()
        self._data = TrainerData(trainer, self.patches)
        self.patches.wrap(trainer, "_run_stage", self._run)
        self.patches.wrap(trainer.strategy, "on_exception", self._on_exception)

    def _on_exception(self, original: Callable[..., None], *args: Any) -> None:
        self.patches.close()  # Lightning has called every callback's `on_exception` by now.
        original(*args)

    def _run(self, run: Callable[[], object]) -> object:
        trainer = self._trainer
        with Patches() as patches:
            loop = TrainerLoop(trainer, self._callback, self._data, patches, self.patches)
            self.session = session = Session(loop, self._plan, patches, self._tally())
            patches.callback(setattr, self, "session", None)
            if (evaluation := evaluation_loop(trainer)) is not None:
                patches.wrap(evaluation, "run", lambda run: session.evaluation(run, trainer.sanity_checking))
                for step in ("validation_step", "test_step"):
                    patches.wrap(trainer.strategy, step, session.evaluation_step)
            return session.run_loop(run, partial(self._connect_steps, session, loop))

    def _connect_steps(self, session: Session, loop: TrainerLoop) -> None:
        trainer = self._trainer
        patches = session.context.patches
        recorder = session.recorder

        def training_step(original: Callable[..., object], *args: Any, **kwargs: Any) -> object:
            return recorder.forward(loop.begin_batch(), original, *args, **kwargs)

        def epoch(run: Callable[..., None], *args: Any) -> None:
            session.epoch(partial(run, *args), trainer.current_epoch)

        def clip(original: Callable[..., None], model: object, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            session.gate.clip_gradients(optimizer, partial(original, model, optimizer, *args, **kwargs))

        patches.wrap(trainer.fit_loop.epoch_loop, "run", epoch)
        patches.wrap(trainer.fit_loop.epoch_loop, "advance", session.batch)
        patches.after(trainer.fit_loop, "on_advance_end", partial(session.events.emit, EpochResultsLogged()))
        with session.group.errors.tolerated("time the loaders", "The wait for data is not measured."):
            patches.after(trainer.fit_loop.epoch_loop, "_on_before_fetch", recorder.data_wait.start)
            patches.after(trainer.fit_loop.epoch_loop, "_on_after_fetch", recorder.data_wait.stop)
        if loop.wrappers and loop.placement.world_size > 1:
            patches.wrap(torch.autograd, "backward", recorder.other_backward)
        patches.wrap(trainer.strategy, "training_step", training_step)
        patches.wrap(trainer.strategy, "backward", recorder.backward)
        patches.wrap(trainer.strategy, "optimizer_step", session.gate.optimizer_step)
        if hasattr(trainer.precision_plugin, "_clip_gradients"):
            patches.wrap(trainer.precision_plugin, "_clip_gradients", clip)
