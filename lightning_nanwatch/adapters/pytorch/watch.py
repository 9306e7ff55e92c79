"""What the user's own loop calls at each step."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.adapters.pytorch.data import PlainData
from lightning_nanwatch.adapters.pytorch.loop import PlainLoop
from lightning_nanwatch.adapters.pytorch.setup import Setup, autocast_now
from lightning_nanwatch.adapters.pytorch.step_function import loss_in
from lightning_nanwatch.capture.loop import BatchPlace
from lightning_nanwatch.capture.view import Phase
from lightning_nanwatch.compat.optimizers import forget_unscaling, mark_stepped, note_no_overflow
from lightning_nanwatch.engine.session import Session

T = TypeVar("T")


class Watch:
    """What ``guard`` gives to its block. Every rank must make the same calls."""

    def __init__(self, session: Session, loop: PlainLoop, setup: Setup, data: PlainData) -> None:
        self._session = session
        self._loop = loop
        self._setup = setup
        self._data = data
        self._epoch = 0
        self._batches = 0
        self._is_open = True
        self._has_asked = False

    def _connect(self) -> None:
        session = self._session
        session.recorder.timeline.phase = Phase.BATCH  # All of the user's loop belongs to its latest batch.

        self._data.on_fetch = lambda: session.group.progress.enter("between steps")  # A long evaluation is no hang.
        self._data.on_end = partial(setattr, session.group.progress, "has_left_loop", True)
        if self._setup.scaler is not None:
            session.context.patches.wrap(self._setup.scaler, "step", self._scaler_step)
        if self._setup.strategy is not None:
            session.context.patches.wrap(self._setup.strategy, "clip_gradients_norm", self._clip)

    def step(self, compute_loss: Callable[..., T], batch: Any, *args: Any) -> T:
        """Call ``compute_loss(model, batch, *args)``, and run the backward pass of its loss.

        To accumulate gradients, call this several times before ``ok``.

        Args:
            compute_loss: It returns the loss, a tuple that begins with it, or a dict with the key ``"loss"``. After a
                failure it is called again on parts of the batch, so it should change nothing outside the model.
            batch: The batch, as the loader gave it or on the device.

        Returns:
            What ``compute_loss`` returned.
        """
        if not self._is_open:
            raise RuntimeError("This guard has been closed. Call `step` inside its `with` block.")
        function = self._loop.function
        outputs = list[T]()
        function.function = compute_loss
        function.autocast = autocast_now(self._loop.device)

        def forward(batch: Any, *args: Any) -> Tensor:
            outputs.append(compute_loss(self._setup.given, batch, *args))
            return loss_in(outputs[0])

        if not self._session.is_watching():
            self._backward(forward(batch, *args))
            return outputs[0]
        recorder = self._session.recorder
        if not self._has_asked:
            recorder.judge_left_out_update()
        place = self._begin_batch(batch)
        self._session.batch(lambda: recorder.backward(self._backward, recorder.forward(place, forward, batch, *args)))
        return outputs[0]

    def _begin_batch(self, batch: Any) -> BatchPlace:
        session = self._session
        with session.group.errors.tolerated("find a batch's loader"):
            self._data.begin(batch)
        if self._data.starts_epoch and self._batches:
            session.end_epoch()
            self._epoch += 1
            self._batches = 0
        step = session.recorder.view.step
        self._loop.global_step += step is not None and step.decided
        if not self._batches:
            session.begin_epoch(self._epoch)
        is_persistent = any(each.persistent_workers for each in self._data.loaders.values())  # A break is not seen.
        session.group.progress.has_left_loop = False if self._data.shows_end and not is_persistent else None
        session.recorder.data_wait.add(self._data.seconds)
        self._batches += 1
        return BatchPlace(self._batches - 1, self._data.ends_epoch)

    def _backward(self, loss: Tensor) -> None:
        with torch.autocast(self._loop.device.type, enabled=False) if self._loop.function.autocast else nullcontext():
            self._setup.backward(loss)

    def ok(self) -> bool:
        """Judge the gradients with all ranks, and return whether to step the optimizer.

        After an ordinary overflow of a ``GradScaler`` this is true, because the scaler leaves that step out itself.

        Raises:
            NanWatchError: On every rank, if the run is stopped.
        """
        self._has_asked = True
        return self._ask()

    def _ask(self) -> bool:
        if not (self._is_open and self._session.is_watching()):
            return True
        optimizer = self._setup.optimizer
        scaler = self._setup.scaler
        if self._session.recorder.view.step is None and self._session.group.rank == 0:
            text = "`ok` was called before any `step`. Only a backward pass that `step` runs is traced to its rank."
            self._session.group.errors.warn_once("no step", text)
        if self._session.gate.ask(optimizer):
            return True
        mark_stepped(optimizer)
        self._session.recorder.release_batches()
        if scaler is not None:  # After this, the scaler works whether or not `update` is called for this step.
            forget_unscaling(scaler, optimizer)
            note_no_overflow(scaler, optimizer, self._loop.device)

        return False

    def _scaler_step(self, original: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """A scaler leaves out ``optimizer.step`` after a NaN, so a loop that has not asked is judged here."""
        return original(optimizer, *args, **kwargs) if optimizer is not self._setup.optimizer or self._ask() else None

    def _clip(self, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Fabric's clipping raises on a non-finite norm, so such a step is judged here, before the loop can ask."""
        try:
            return original(*args, **kwargs)
        except RuntimeError as error:
            if "non-finite" not in str(error) or self._ask():
                raise
        return torch.full((), torch.nan, device=self._loop.device)

    def _finish(self) -> None:
        self._session.group.progress.has_left_loop = True
        if self._batches:
            self._session.end_epoch()

    def _close(self) -> None:
        """Let go of the model, since the user's variable for this object outlives the block."""
        self._is_open = False
        del self._session, self._loop, self._setup, self._data
