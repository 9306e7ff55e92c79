"""What a loop calls at each step if it hands its steps over, so that the whole of a failed one can be rerun."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_nanwatch.adapters.pytorch.data import plain_tensors
from lightning_nanwatch.adapters.pytorch.observer import Observer
from lightning_nanwatch.adapters.pytorch.passes import Passes
from lightning_nanwatch.adapters.pytorch.setup import Setup, autocast_now
from lightning_nanwatch.adapters.pytorch.step_function import PlainStep, loss_in

T = TypeVar("T")


class Watch:
    """What ``guard`` gives to its block. A loop need not call it, but every rank must make the same calls."""

    def __init__(self, observer: Observer, setup: Setup) -> None:
        self._observer = observer
        self._setup: Setup | None = setup
        self._function: PlainStep | None = None
        self._has_asked = False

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
        passes = self._observer.passes
        setup = self._setup
        if passes is None or setup is None:
            raise RuntimeError("This guard has been closed. Call `step` inside its `with` block.")
        function = self._function = self._function or _step_function(passes, setup)
        outputs = list[T]()
        function.function = compute_loss
        function.autocast = autocast_now(passes.loop.device)

        def forward(batch: Any, *args: Any) -> Tensor:
            outputs.append(compute_loss(setup.given, batch, *args))
            return loss_in(outputs[0])

        def backward(loss: Tensor) -> None:
            with torch.autocast(passes.loop.device.type, enabled=False) if function.autocast else nullcontext():
                setup.backward(loss)

        if passes.session.is_watching():
            self._watched_step(passes, forward, backward, batch, args)
        else:
            backward(forward(batch, *args))
        return outputs[0]

    def _watched_step(
        self, passes: Passes, forward: Callable[..., Tensor], backward: Callable[..., None], batch: Any, args: Any
    ) -> None:
        observer = self._observer
        recorder = passes.session.recorder
        if not self._has_asked:
            recorder.judge_left_out_update()
        passes.evaluation.end_if_over()
        passes.count_step()
        place = passes.epochs.begin_batch(plain_tensors(batch))
        observer.has_called_ddp = False
        observer.direct_call = None

        def run() -> None:
            loss = recorder.forward(place, forward, batch, *args)
            if passes.loop.wrappers and not observer.has_called_ddp:
                recorder.timeline.updates.bypass = observer.direct_call
            recorder.backward(backward, loss)

        passes.session.batch(run)

    def ok(self) -> bool:
        """Judge the gradients with all ranks, and return whether to step the optimizer.

        After an ordinary overflow of a ``GradScaler`` this is true, because the scaler leaves that step out itself.

        Raises:
            NanWatchError: On every rank, if the run is stopped.
        """
        self._has_asked = True
        return self._ask()

    def _ask(self) -> bool:
        passes = self._observer.passes
        if passes is None or self._setup is None or not passes.session.is_watching() or self._setup.is_accumulating():
            return True
        passes.before_update(self._setup.optimizer)
        return self._observer.ask(self._setup.optimizer)

    def _clip(self, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Fabric's clipping raises on a non-finite norm, so such a step is judged here, before the loop can ask."""
        try:
            return original(*args, **kwargs)
        except RuntimeError as error:
            if "non-finite" not in str(error) or self._ask():
                raise
        return torch.full((), torch.nan)

    def _close(self) -> None:
        """Let go of the model, since the user's variable for this object outlives the block."""
        self._setup = None
        self._function = None


def _step_function(passes: Passes, setup: Setup) -> PlainStep:
    function = PlainStep(setup, passes.loop.device)
    passes.loop.use_step_function(function, setup.optimizer)
    passes.loop.use_scaler(setup.scaler)
    return function
