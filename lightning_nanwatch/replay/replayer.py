"""Reruns one micro-batch on this rank alone, to see whether and where it fails."""

import gc
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_nanwatch.batchnorm.layers import running_statistics
from lightning_nanwatch.capture.weights import gradients_of
from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.compat.dispatch import outside_modes
from lightning_nanwatch.records.internal_errors import DeviceLostError, is_device_error
from lightning_nanwatch.records.redaction import redact
from lightning_nanwatch.replay.growth import Magnitudes
from lightning_nanwatch.replay.other_data import OtherData
from lightning_nanwatch.replay.replay_mode import NARROW, Op, OutOfTime, ReplayMode
from lightning_nanwatch.replay.sandbox import Sandbox, sandbox
from lightning_nanwatch.replay.shards import Shards
from lightning_nanwatch.replay.sites import Site, Sites, raised_at
from lightning_nanwatch.replay.step_function import StepFunction
from lightning_nanwatch.replay.tracer import FirstNonFinite, Tracer
from lightning_nanwatch.utils.attributes import Numbers, changed, numbers_of
from lightning_nanwatch.utils.batches import change_part, map_tensors, select, tensors_of
from lightning_nanwatch.utils.random_state import RandomState
from lightning_nanwatch.utils.tensors import nonfinite_kind, nonfinite_kinds, total_norm

T = TypeVar("T")


@dataclass(frozen=True)
class Case:
    """Everything that a step depends on besides the model.

    ``state`` overrides buffers and parameters by name, and ``numbers`` overrides plain attributes. ``size`` counts the
    samples under the path ``part``, which picks one loader's share of a combined batch. ``time_first`` goes to
    ``select``.
    """

    batch: Any
    arguments: tuple[Any, ...]
    size: int
    random: RandomState
    state: Mapping[str, Tensor]
    numbers: Numbers = field(default_factory=dict)
    time_first: bool = False
    part: str = ""
    #: The user keeps these tensors on the host, although the run is on an accelerator. See ``host_tensors``.
    stay_on_host: frozenset[str] = frozenset()
    is_cut: bool = False

    def cut(self, positions: list[int]) -> Any:
        return change_part(self.batch, self.part, lambda part: select(part, positions, self.size, self.time_first))

    def only(self, positions: list[int], make_batch: Callable[[list[int]], Any] | None = None) -> "Case":
        """The case with only these samples. A single sample is doubled, since BatchNorm refuses a batch of one."""
        positions = positions * 2 if len(positions) == 1 else positions
        return replace(self, batch=(make_batch or self.cut)(positions), size=len(positions), is_cut=True)

    def with_copies(self, positions: list[int]) -> "Case":
        """The case with copies of these samples in place of the others, for a batch whose size must stay as it is."""
        kept = set(positions)
        return self.only([each if each in kept else positions[each % len(positions)] for each in range(self.size)])

    def on_host(self) -> "Case":
        def copy(_: str, tensor: Tensor) -> Tensor:
            return tensor.detach().to("cpu", copy=True).requires_grad_(tensor.requires_grad)

        state = {name: copy(name, tensor) for name, tensor in self.state.items()}
        return replace(self, batch=map_tensors(self.batch, copy), state=state)


def host_tensors(model: nn.Module, batch: Any, device: torch.device) -> frozenset[str]:
    """The names of the parameters, buffers and parts of the batch that are not on the run's accelerator."""
    named = [*model.named_parameters(), *model.named_buffers(), *((f"batch{p}", t) for p, t in tensors_of(batch))]
    return frozenset(name for name, tensor in named if tensor.is_cpu and device.type != "cpu")


@dataclass(frozen=True)
class Result:
    status: str  # One of "passed", "failed" and "threw".
    reached: str = ""  # What was not finite: "loss", "gradient" or "buffer".
    nonfinite: list[FirstNonFinite] = field(default_factory=list)  # Where the bad values began, earliest first.
    error: str = ""
    raised_at: Site | None = None  # Where the step raised that error.
    loss: float = math.nan
    largest_loss: float = math.nan  # This is the largest magnitude among the losses of all backward passes.
    grad_norm: float = math.nan
    modules: list[str] = field(default_factory=list)  # The modules, in the order in which they ran.
    narrow: bool = False  # Whether any op gave a 16-bit float.
    collectives: bool = False
    own_generator: bool = False  # Whether the step may have used a generator whose state was not saved.
    other_data: bool = False  # Whether it read data from elsewhere than its batch and its model.
    narrow_draw: bool = False  # Whether a rerun in float32 would draw other random numbers.
    rnn_dropout: bool = False  # Whether cuDNN may have drawn other dropout masks than in the step itself.
    writes: Numbers = field(default_factory=dict)  # The earlier values of the plain attributes that it changed.

    @property
    def first_nonfinite(self) -> FirstNonFinite | None:
        return self.nonfinite[0] if self.nonfinite else None


def _has_rnn_dropout(layer: nn.Module) -> bool:
    """cuDNN keeps its own state for this dropout, and restoring torch's generator seeds that state anew."""
    return isinstance(layer, nn.RNNBase) and layer.training and layer.dropout > 0 and layer.num_layers > 1


def _nonfinite(tensors: list[Tensor]) -> list[Tensor]:
    """Those that are not finite. The ops that find them are no part of the step, and so are not traced."""
    with outside_modes():
        return [tensors[int(place)] for place in nonfinite_kinds((str(at), each) for at, each in enumerate(tensors))]


class _Failed(BaseException):
    """Ends a manually optimized step at the update that would have been refused."""


class Replayer:
    """Reruns cases on one model until the deadline, which is a reading of ``time.monotonic()``.

    Args:
        loss_suffices: Count a non-finite loss as a failure even if the gradients and buffers are finite.
    """

    def __init__(
        self, function: StepFunction, device: torch.device, deadline: float = math.inf, loss_suffices: bool = False
    ) -> None:
        self.function = function
        self.device = device
        self._deadline = deadline
        self._loss_suffices = loss_suffices or function.loss_suffices
        self.buffers_after: dict[str, Tensor] = {}
        self.shards = Shards.of(function.model)
        #: These see each op of a rerun, with its site.
        self.observers: list[Callable[[Op, Site], None]] = []

    def measure(self, case: Case) -> Magnitudes:
        """Rerun a case, and return how large the values of each op were."""
        magnitudes = Magnitudes()
        self.observers.append(magnitudes.observe)
        try:
            self.run(case)
        finally:
            self.observers.pop()
        return magnitudes

    def run(self, case: Case, float32: bool = False, keep_buffers: bool = False) -> Result:
        """Rerun a case. An exception in the step gives the status ``"threw"``.

        Raises:
            DeviceLostError: If the rerun has left the device unusable.
        """
        try:
            return self.run_or_raise(case, float32, keep_buffers)
        except OutOfTime:
            reason = "the time limit ran out"
            site = None
        except Exception as error:
            reason = redact(f"{type(error).__name__}: {error}")[:300]
            site = raised_at(error)
            if is_device_error(error):
                raise DeviceLostError(reason.splitlines()[0]) from None
        gc.collect()  # The traceback's frames may hold the rerun's tensors in a reference cycle.
        return Result("threw", error=reason, raised_at=site)

    def run_or_raise(self, case: Case, float32: bool = False, keep_buffers: bool = False) -> Result:
        def copy_of(name: str, tensor: Tensor, may_share: bool = False) -> Tensor:
            place = self.device if tensor.is_cpu and name not in case.stay_on_host else tensor.device
            if may_share and tensor.device == place:
                return tensor.data
            return tensor.detach().to(place, torch.float32 if float32 and tensor.dtype in NARROW else None, copy=True)

        with sandbox(self.function, self.device, case.state, case.numbers, copy_of) as box:
            batch = map_tensors(case.batch, lambda path, t: copy_of(f"batch{path}", t).requires_grad_(t.requires_grad))
            with self.shards.gathering(box) if self.shards else nullcontext():
                result = self._traced(case, batch, box, float32)
            self.buffers_after = dict(self.function.model.named_buffers()) if keep_buffers else {}
            return result

    def gather(self, group: RankGroup, label: str, ranks: list[int], rerun: Callable[[], T]) -> dict[int, T]:
        """Call ``rerun`` on each of these ranks, and give all ranks the results. This is collective."""
        if self.shards is not None:
            return self.shards.take_turns(group, label, ranks, rerun)
        answers = group.gather(label, lambda: [rerun()] if group.rank in ranks else [])
        return {rank: answer[0] for rank, answer in answers.items() if answer}

    def _traced(self, case: Case, batch: Any, box: Sandbox, float32: bool) -> Result:
        module = self.function.model
        device = self.device
        numbers = numbers_of(module)
        # A tensor in one of the model's lists or dicts may be an item of a queue, so it is not the model's own.
        attributes = [each for name, each in box.attributes.items() if "[" not in name]
        inputs = dict(tensors_of(batch))
        other_data = OtherData([*module.parameters(), *module.buffers(), *attributes, *inputs.values()])
        observers = [other_data.observe, *self.observers]
        tracer = Tracer(Sites(module, self._traced.__code__), case.size, observers)
        for path, tensor in inputs.items():
            tracer.seed("input", path, tensor)
        for name, tensor in box.attributes.items():
            tracer.seed("attribute", name, tensor)
        extreme = {name: kind for name, buffer in module.named_buffers() if (kind := nonfinite_kind(buffer))}
        for name in (name for name, kind in extreme.items() if kind == "NaN"):  # An infinity may be deliberate.
            tracer.seed("buffer", name, module.get_buffer(name))
        losses: list[Tensor] = []

        # A step that moves or clears its gradients itself is judged by what its backward passes gave.
        early: list[FirstNonFinite] = []

        def on_backward(loss: Tensor) -> None:
            losses.append(loss.detach())
            early.extend(tracer.trace(_nonfinite(gradients_of(list(box.parameters.values())))))

        def on_step(parameters: list[Tensor]) -> None:
            if _nonfinite(gradients := gradients_of(parameters)):
                raise _Failed
            if gradients:
                early.clear()  # The step has cleaned them.

        box.on_backward = on_backward
        box.on_step = on_step
        mode = ReplayMode(tracer.observe, self._deadline, float32, case.is_cut, box.shared)
        case.random.apply(device)
        try:
            with suppress(_Failed), mode.running():
                self.function.run(batch, case.arguments, on_backward, float32)
        finally:
            del box.on_backward, box.on_step  # They refer to the box, which would then outlive the rerun.

        gradients = [*gradients_of(list(box.parameters.values())), *box.sharded_gradients]
        statistics = running_statistics(module).keys() - extreme.keys()
        buffers = [each for name, each in module.named_buffers() if name in statistics]

        found = {"loss": losses, "gradient": gradients, "buffer": buffers}
        bad = {what: failing for what, tensors in found.items() if (failing := _nonfinite(tensors))}
        harmless = set() if self._loss_suffices else {"loss"}
        failed = bool(early or bad.keys() - harmless)
        reached = ""
        origins: list[FirstNonFinite] = []
        if failed:
            reached = next(iter(bad), "gradient")
            origins = tracer.trace(bad[reached]) if bad else early
        with torch.no_grad():
            return Result(
                "failed" if failed else "passed",
                reached,
                origins,
                loss=float(losses[0].float().mean()) if losses else math.nan,
                largest_loss=max((abs(float(each.float().mean())) for each in losses), default=math.nan),
                grad_norm=float(total_norm(gradients, device)),
                modules=list(tracer.modules),
                narrow=mode.saw_narrow,
                collectives=mode.saw_collective,
                own_generator=mode.saw_own_generator or box.has_own_generator,
                other_data=other_data.was_read,
                narrow_draw=mode.saw_narrow_draw,
                rnn_dropout=device.type != "cpu" and any(map(_has_rnn_dropout, module.modules())),
                writes=changed(numbers_of(module), numbers),
            )
