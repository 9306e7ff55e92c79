"""Finds non-finite outputs and logged values in validation and test, without a collective."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.capture.buffers import Buffers
from lightning_nanwatch.capture.events import (
    EvaluationBatchEnded,
    EvaluationBatchesEnded,
    EvaluationBatchStarted,
    EvaluationEnded,
    on_event,
)
from lightning_nanwatch.capture.loop import LoggedValues
from lightning_nanwatch.checks.nonfinite.bad_batch import FirstBadBatch, examine
from lightning_nanwatch.checks.nonfinite.judge_evaluation import (
    EvaluationFault,
    EvaluationResult,
    Examined,
    judge_evaluation,
)
from lightning_nanwatch.compat.metrics import is_metric, is_summed
from lightning_nanwatch.engine.capabilities import Evaluation
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.utils.batches import UnreadableBatchError, tensors_of
from lightning_nanwatch.utils.tensors import dense, has_values, total_norm, with_lenient

_READ_EVERY = 1024  # This many flags are kept on the device between host syncs.
_MOST_EXAMINED = 3  # A rank examines a bad batch in at most this many evaluations of a run.
_TARGETS = re.compile(r"target|label|true|truth", re.IGNORECASE)


def _float_tensors(value: object) -> list[tuple[str, Tensor]]:
    try:
        return [
            (path, dense(each))
            for path, each in tensors_of(value, skims=True)
            if each.is_floating_point() and has_values(each)
        ]
    except UnreadableBatchError:
        return []


def _resembles(path: str, output: Tensor, given: Tensor) -> bool:
    shared = output.untyped_storage().data_ptr() == given.untyped_storage().data_ptr()
    return given.numel() > 0 and (output.numel() == given.numel() or shared or bool(_TARGETS.search(path)))


def _tensor_states(value: object) -> tuple[list[Tensor], list[Tensor]]:
    """Return a metric's running float sums and its other float states, which may start out infinite."""
    metrics = [each for each in value.modules() if is_metric(each)] if is_metric(value) else []
    sums: list[Tensor] = []
    others: list[Tensor] = []
    for metric in metrics:
        for name, state in metric.metric_state.items():
            if isinstance(state, Tensor) and state.is_floating_point():
                (sums if is_summed(metric, name) else others).append(state.detach())
    return sums, others


def failing_tensors(key: str, logged: dict[str, Any], output: object) -> list[Tensor]:
    """The tensors of a rerun that go by this key in a fault."""
    named = {f"output{path}": [tensor.max()] for path, tensor in _float_tensors(output) if tensor.numel()}
    for name, value in logged.items():
        sums, others = _tensor_states(value)
        named[f"logged metric {name!r}"] = [*sums, *(each for each in others if each.isnan().any())]
        named[f"logged value {name!r}"] = [torch.as_tensor(value)] if isinstance(value, (Tensor, float)) else []
    return named.get(key, [])


class EvaluationCheck(Check):
    requires = (Evaluation, LoggedValues)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._device = self.loop.device
        self._post = self.responder.topic(
            "the evaluation", judge_evaluation, lambda each: (each.stage, each.path, *each.ranks[:8])
        )
        self.loop.get(LoggedValues).listen(self._logged, in_training=False)
        self._pending: list[tuple[EvaluationFault, Tensor]] = []
        self._faults: dict[tuple[str, int], EvaluationFault] = {}
        self._metrics: set[str] = set()
        self._where: tuple[int | None, int] = None, 0
        self._values: list[Tensor] = []  # These are the flags of the current batch.
        self._first_bad = FirstBadBatch()
        self._batches_examined = 0
        self._examined: Examined | None = None

    @on_event
    def _evaluation_batch_start(self, event: EvaluationBatchStarted) -> None:
        self._where = event.batch_idx, event.dataloader_idx
        self._values = []

    @on_event
    def _evaluation_batches_end(self, event: EvaluationBatchesEnded) -> None:
        """Examine the first bad batch now, while the model is still in evaluation mode."""
        self._where = None, 0
        first_bad = self._first_bad
        self._first_bad = FirstBadBatch()
        self._read()
        if self._faults and (micro := first_bad.take()) is not None:
            self._batches_examined += 1
            self.group.progress.enter("diagnosis")
            faults = list(self._faults.values())
            self._examined = examine(self.context, micro, faults, partial(failing_tensors, faults[0].key))
            self.group.progress.enter("evaluation")

    @on_event
    def _evaluation_end(self, event: EvaluationEnded) -> None:
        self._post(self._take)

    def _logged(self, name: str, value: object, batch_size: int | None) -> None:
        if isinstance(value, Tensor) and value.is_floating_point():
            self._note(f"logged value {name!r}", dense(value).sum())
        elif is_metric(value):  # Only its state is checked, because computing it would be a collective.
            self._metrics.add(name)
            if any(states := _tensor_states(value)):
                strict, lenient = states
                self._note(f"logged metric {name!r}", with_lenient(total_norm(strict, self._device), lenient))

    def _computed(self, results: Mapping[str, Tensor]) -> None:
        """Check the final values of the logged metrics, which can be NaN even though every state was finite."""
        names = self._metrics
        self._metrics = set()
        for key, value in results.items():
            if key.partition("/dataloader_idx_")[0] in names and value.is_floating_point():
                self._note(f"logged metric {key!r}", value.sum())

    @on_event
    def _evaluation_batch_end(self, event: EvaluationBatchEnded) -> None:
        """Check the outputs, except any that resembles a batch tensor with a NaN, as targets with no label have."""
        outputs = _float_tensors(torch.tensor(event.output) if isinstance(event.output, float) else event.output)
        given = [tensor for _, tensor in _float_tensors(event.batch)] if any(t.ndim for _, t in outputs) else []
        micro = event.kept
        rows = {}
        for path, tensor in filter(lambda each: each[1].numel(), outputs):
            largest = tensor  # The maximum ignores the -Inf of a masked logit.
            if micro is not None and tensor.ndim and len(tensor) == micro.size:
                largest = rows[f"output{path}"] = tensor[..., None].amax(list(range(1, tensor.ndim + 1)))
            flag = largest.max().to(self._device, non_blocking=True)

            for target in (each for each in given if tensor.ndim and _resembles(path, tensor, each)):
                flag = flag.masked_fill(target.max().isnan().to(self._device, non_blocking=True), 0)
            self._note(f"output{path}", flag)
        if self._values and self._batches_examined < _MOST_EXAMINED and micro is not None:
            micro.output = rows
            self._first_bad.add(micro, self._values)

    def _note(self, key: str, value: Tensor) -> None:
        self._values.append(value := value.to(self._device, non_blocking=True))
        self._pending.append((EvaluationFault(key, *self._where), value))
        if len(self._pending) >= _READ_EVERY:
            self._read()

    def _read(self) -> None:
        pending = self._pending
        self._pending = []
        finite = torch.stack([value for _, value in pending]).isfinite().tolist() if pending else []
        for fault in (fault for (fault, _), ok in zip(pending, finite, strict=True) if not ok):
            first = self._faults.get((fault.key, fault.dataloader_idx))
            self._faults[fault.key, fault.dataloader_idx] = replace(first, count=first.count + 1) if first else fault

    def _take(self) -> EvaluationResult:
        self._computed(self.loop.get(Evaluation).results())
        self._read()
        faults = list(self._faults.values())
        examined = self._examined
        self._faults = {}
        self._examined = None
        self._values = []
        return EvaluationResult(faults, Buffers(self.loop.model, self._device).damage() if faults else {}, examined)
