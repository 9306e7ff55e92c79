"""Follows one process through its first updates, an epoch's end and a validation, and then holds it still."""

import math
import os
import random
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanwatch.adapters.pytorch.data import plain_tensors
from lightning_nanwatch.batchnorm.layers import synchronize, synchronize_torch_layers, unsynced_layers
from lightning_nanwatch.compat.modules import BatchNorm
from lightning_nanwatch.parity.measured import Outputs
from lightning_nanwatch.parity.probe.feed import Cut, Feed
from lightning_nanwatch.parity.probe.launchers import launched_rank
from lightning_nanwatch.parity.probe.lent_inputs import LentInputs
from lightning_nanwatch.parity.probe.order import Order, Role
from lightning_nanwatch.parity.probe.trace import CannotCompare, Figure, Folder, Moment, Trace
from lightning_nanwatch.parity.probe.updates import Updates
from lightning_nanwatch.parity.probe.weights import Weights
from lightning_nanwatch.parity.shared_noise import SharedNoise
from lightning_nanwatch.utils.patches import Patches

_READ_AHEAD = 2  # A script may make this many more updates from batches that it has fetched already.
_RARE_TURNS = 4  # An optimizer that has not stepped after this many times the steps is not waited for.
_MOST_PASSES = 1024
_MOST_EPOCHS = 50  # A validation is awaited for so many more epochs, while their weights fit into so many bytes.
_MOST_BYTES = 1 << 31


class Probe:
    def __init__(self, order: Order) -> None:
        self.order = order
        self.trace = Trace(rank=launched_rank())
        self.source = Folder(order.source).traces() if order.source else []
        shapes = {shape for each in self.source for shape in each.noise_shapes} if order.role is Role.ONE else None
        self.noise = SharedNoise(shapes)
        self.trace.noise_shapes = self.noise.shapes
        self.feed = Feed(order, self.trace, self.source, lambda: self.has_enough, self._note_batch)
        self.inputs = LentInputs(order, self.trace, len(self.source), self._note_shares)
        self.weights = Weights(order, self.trace)
        self.updates = Updates(order, self.trace, self.weights)
        self.syncs_batchnorm = order.syncs_batchnorm
        self.is_inside = False  # A module, a backward pass or the probe itself is at work.
        self.joined_size = 0
        self._outputs = Outputs(self.updates.step, 1)
        self._keeps_outputs = False
        self._is_in_backward = False
        self._is_fed_by_script = False
        self._steps_when_enough = 0
        self._short_epochs = 0
        self._new: list[Optimizer] = []
        self._steps: dict[Optimizer, int] = {}
        self._stepping: Optimizer | None = None
        self._first: Optimizer | None = None
        self._rates: set[float] = set()
        self._patches = Patches()

    @property
    def has_enough(self) -> bool:
        most = max(self._steps.values(), default=0)
        return most >= self.order.steps * (1 if all(self._steps.values()) else _RARE_TURNS)

    @contextmanager
    def at_work(self) -> Iterator[None]:
        before = self.is_inside
        self.is_inside = True
        try:
            yield
        except CannotCompare as reason:
            self.order.note("cannot", str(reason))
            self.finish()
        finally:
            self.is_inside = before

    def note_optimizer(self, optimizer: Optimizer) -> None:
        self._new.append(optimizer)
        self._steps[optimizer] = 0

    def _note_shares(self, sizes: list[int]) -> None:
        self.noise.note_batch(sizes)
        self.joined_size = sum(sizes)

    def _note_batch(self, sizes: list[int]) -> None:
        self._note_shares(sizes)
        if not self.trace.losses:
            self._outputs.restart(self.trace.world_size)
            self.trace.input_values = 0
        self._share_noise()

    def _share_noise(self) -> None:
        """Until there is an optimizer, the script may still be drawing its weights."""
        if self._steps and not self.noise.has_begun and self.order.is_repeat:
            random.seed(1)
            np.random.seed(1)
        if self._steps:
            self.noise.begin()

    def _adopt(self, called: nn.Module | None) -> None:
        models = []
        while self._new:
            models += self.weights.adopt_trained(self._new.pop(0))
        if self._steps and called is not None:
            models += self.weights.adopt(called)
        for model in models:
            if self.syncs_batchnorm:
                synchronize(model, self._patches)
            elif not any(each.is_cuda for each in model.parameters()):
                synchronize_torch_layers(model, self._patches)

    def call(self, run: Callable[[], Any], module: nn.Module, inputs: tuple[Any, Any]) -> Any:
        if self.feed.is_fetching or torch.jit.is_tracing():
            return run()
        if self.is_inside:
            return self._keeping_output(run, module)
        with self.at_work():
            self._adopt(module)
            self._keeps_outputs = torch.is_grad_enabled() and bool(self._steps) and not self.trace.losses
            if torch.is_grad_enabled() and self._steps:
                self._before_training_call(inputs)
            elif self.trace.updates and self.feed.latest is not None and not self.feed.latest.reading.is_training:
                self.trace.has_validated = True
            try:
                return self._keeping_output(run, module)
            finally:
                self.feed.module_calls += 1

    def _before_training_call(self, inputs: tuple[Any, Any]) -> None:
        if not self.feed.is_feeding:
            was_open = self.inputs.is_open
            self.inputs.meet(inputs, is_of_module=True)
            if not was_open:
                self._share_noise()
            if not (was_open or self.trace.losses):
                self._outputs.restart(self.trace.world_size)
        elif not self.noise.is_on:
            self._share_noise()
        if not self.trace.updates:
            self.trace.input_values += sum(each.numel() for each in plain_tensors(inputs))

    def _keeping_output(self, run: Callable[[], Any], module: nn.Module) -> Any:
        output = run()
        name = self.weights.layers.get(module)
        step = self.updates.step
        if name is not None and isinstance(module, BatchNorm) and unsynced_layers(module) and name not in step.unsynced:
            step.unsynced = [*step.unsynced, name]
        if name and self._keeps_outputs and not self.trace.losses:
            self._outputs.keep(name, output)
        return output

    def backward(self, run: Callable[[], None], roots: Any) -> None:
        if self._is_in_backward or not self._steps or self.feed.is_fetching:
            return run()
        with self.at_work():
            self._before_backward(sum(float(each.detach().sum()) for each in plain_tensors(roots)))
            self._is_in_backward = True
            try:
                run()
            finally:
                self._is_in_backward = False
        if self._is_fed_by_script:
            self.noise.end()

    def _before_backward(self, loss: float) -> None:
        if self.has_enough and not self._goes_on():
            self.finish()
        if self.order.role is Role.ONE and not self.trace.passes and len(self.trace.losses) == self.source[0].passes[0]:
            self._stop_to_regroup()
        if len(self.trace.losses) == _MOST_PASSES and not self.trace.updates:
            raise CannotCompare(f"no optimizer has stepped after {_MOST_PASSES} backward passes")
        self._adopt(None)
        self._is_fed_by_script = self.inputs.is_open
        self.inputs.close()
        if not self._is_fed_by_script:
            self.feed.note_backward()
        self.updates.note_loss(loss)
        self.trace.losses.append(loss)

    def _goes_on(self) -> bool:
        """Whether to train on, with batches that were read ahead, or in epochs of one batch until a validation."""
        latest = self.feed.latest
        if latest is None or self.inputs.is_open:
            return False
        if latest.reading.is_training:
            return max(self._steps.values()) < self._steps_when_enough + _READ_AHEAD
        self._steps_when_enough = max(self._steps.values())
        self._short_epochs += 1
        word = f"epoch.{self._short_epochs}"
        if self.trace.rank == 0:  # It may be the only rank that validates.
            is_late = self._short_epochs > _MOST_EPOCHS or self._short_epochs * self.weights.size > _MOST_BYTES
            self.order.note(word, "" if self.trace.has_validated or is_late else "goes on")
        while word not in (notes := self.order.notes()):
            time.sleep(0.01)
        return bool(notes[word])

    def _stop_to_regroup(self) -> None:
        """One rank takes another number of batches for an update."""
        if not self.order.shares_per_batch:
            self.order.note("regroup")
            self.finish()

    def before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._stepping is not None:  # One optimizer wraps another.
            self._steps.pop(optimizer, None)
            return None
        self._stepping = optimizer
        with self.at_work():
            self._adopt(None)
            self._note_rates(optimizer)
            self.updates.begin(optimizer)
            if kwargs.get("closure") is not None:
                return args, kwargs | {"closure": self.updates.measuring(optimizer, kwargs["closure"])}
            if len(args) > 1 and callable(args[1]):
                return (args[0], self.updates.measuring(optimizer, args[1]), *args[2:]), kwargs
            self.updates.measure(optimizer)
        return None

    def _note_rates(self, optimizer: Optimizer) -> None:
        group = optimizer.param_groups[0]
        self._rates |= _rates_of(optimizer)
        self._first = self._first or optimizer
        if optimizer is self._first and group.get("lr") is not None and not self._short_epochs:
            self.trace.rates.append(float(group["lr"]))
            self.trace.base_rate = self.trace.base_rate or float(
                group.get("max_lr", group.get("initial_lr", group["lr"]))
            )

    def after_step(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer is not self._stepping:
            return
        self._stepping = None
        with self.at_work():
            self.updates.step.gathered = self.noise.gathered
            self.updates.step.reduced = self.noise.reduced
            self.updates.step.uncontrolled = set(self.noise.uncontrolled)
            self.updates.end(optimizer, is_compared=not self._short_epochs)
        had_enough = self.has_enough
        self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        if not had_enough:
            self._steps_when_enough = max(self._steps.values())
        if optimizer is self._first and not self._short_epochs:
            self.trace.passes.append(len(self.trace.losses))
            self.trace.fetches.append(self.feed.main_fetches)
        if not self._short_epochs:
            self.trace.compared_updates = self.trace.updates
            self.order.note("progress", f"update {len(self.trace.passes)}")
        self._save()
        if self.order.role is Role.ALONE and len(self.trace.passes) > 1:
            self.finish()
        if self.order.role is Role.ONE and self.trace.passes[0] != self.source[0].passes[0]:
            self._stop_to_regroup()

    def log(self, figures: Mapping[Any, Any], is_of_epoch: bool | None = None, is_result: bool = False) -> None:
        """Without ``is_of_epoch``, a figure is of the epoch if it is logged after the loop over a loader."""
        is_of_epoch = not self.feed.is_in_loop if is_of_epoch is None else is_of_epoch
        rates = self._rates.union(*map(_rates_of, self._steps))
        with self.at_work():
            for name, value in figures.items():
                if isinstance(value, Mapping):
                    self.log({f"{name}/{key}": each for key, each in value.items()}, is_of_epoch, is_result)
                elif (number := _number(value)) is not None:
                    is_rate = any(math.isclose(number, each, rel_tol=1e-6) for each in rates if each)
                    after = self.trace.updates if is_of_epoch else len(self.trace.losses)
                    self.trace.figures[Moment(str(name), is_of_epoch, after)] = Figure(number, is_rate, is_result)
            self._save()

    def end_loop(self) -> None:
        """Lightning leaves its loop without asking the loader for more."""
        if self.feed.latest is not None:
            self.feed.latest.has_ended = True

    def _save(self) -> None:
        if self.trace.updates:  # Otherwise this may be the process that has only started the ranks.
            Folder(self.order.folder).save(self.trace, "trace", self.trace.rank)

    def end(self, error: BaseException | None) -> None:
        """The script ends by itself."""
        if error is not None and isinstance(error.__cause__ or error, Cut):
            self.finish()
        self._save()
        if error is not None:
            self.order.note(f"error.{time.time_ns()}", "".join(traceback.format_exception(error)))

    def finish(self) -> NoReturn:
        """Wait to be killed. Leaving would look like a failure to the launcher, which would end the other ranks."""
        self._save()
        self.order.note(f"done.{self.trace.rank}", str(self.trace.world_size))
        while os.path.exists(self.order.folder):
            time.sleep(0.2)
        os._exit(0)


def _rates_of(optimizer: Optimizer) -> set[float]:
    return {float(each["lr"]) for each in optimizer.param_groups if each.get("lr") is not None}


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, RuntimeError):
        return (
            None if isinstance(value, (str, bytes)) else float(value.detach() if isinstance(value, Tensor) else value)
        )
    return None
