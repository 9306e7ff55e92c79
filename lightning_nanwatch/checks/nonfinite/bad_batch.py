"""Keeps the first batch of an evaluation that gave a non-finite value, and finds out what it shows."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.capture.step import MicroBatch
from lightning_nanwatch.checks.nonfinite.judge_evaluation import (
    EvaluationFault,
    EvaluationResult,
    Examined,
    judge_evaluation,
)
from lightning_nanwatch.engine.capabilities import Evaluation
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.replay.peer_replay import case_for, isolate_cause
from lightning_nanwatch.replay.replayer import Case
from lightning_nanwatch.replay.samples.sightings import Sighting, nonfinite_samples, wild_samples
from lightning_nanwatch.replay.verdict import Experiments
from lightning_nanwatch.utils.batches import tensors_of
from lightning_nanwatch.utils.tensors import has_values

_MOST_BYTES = 16 << 20  # The latest batch is kept even if it is larger.
_MOST_BATCHES = 1024


class _Flag:
    """Whether a batch's values were all finite. On CUDA, reading it does not wait for later batches."""

    def __init__(self, values: list[Tensor]) -> None:
        self._finite = torch.stack(values).isfinite().all()
        self._event = None
        if self._finite.is_cuda:
            stream = torch.cuda.current_stream(self._finite.device)
            self._finite = self._finite.to("cpu", non_blocking=True)
            self._event = stream.record_event()

    def __bool__(self) -> bool:
        if self._event is not None:
            self._event.synchronize()
        return bool(self._finite)


class FirstBadBatch:
    """Keeps the latest batches until their flags are read, which is put off so that the host need not wait."""

    def __init__(self) -> None:
        self._kept: deque[tuple[MicroBatch, _Flag, int]] = deque()
        self._bytes = 0
        self._bad: MicroBatch | None = None

    def add(self, micro: MicroBatch, values: list[Tensor]) -> None:
        if self._bad is not None:
            return
        size = sum([each.numel() * each.element_size() for _, each in tensors_of(micro.batch, skims=True)])
        self._kept.append((micro, _Flag(values), size))
        self._bytes += size
        room = 0 if values[0].is_cpu else _MOST_BATCHES
        while len(self._kept) > (min(room, 1) if self._bytes > _MOST_BYTES else room):
            self._read_oldest()

    def _read_oldest(self) -> None:
        micro, is_finite, size = self._kept.popleft()
        self._bytes -= size
        if not is_finite:
            self._bad = micro
            self._bytes = 0
            self._kept.clear()

    def take(self) -> MicroBatch | None:
        """Return the first batch with a non-finite value. This waits for the device."""
        while self._kept:
            self._read_oldest()
        return self._bad


def examine(
    context: Context,
    micro: MicroBatch,
    faults: list[EvaluationFault],
    failing: Callable[[dict[str, Any], Any], list[Tensor]],
) -> Examined:
    """Examine an evaluation's batch on this rank alone. ``failing`` picks the tensors to trace in a rerun."""
    loop = context.loop
    case = case_for(loop, micro, {})
    if loop.support.sharded or not context.reruns(has_failed="nonfinite" in context.options.fatal):
        examined = _look(context, micro, case, faults)
    else:
        replayer = context.replayer(loop.get(Evaluation).step_function(failing), loss_suffices=True)
        own = replace(replayer.run(case), modules=[])
        doubt = "an evaluation's batches are not copied, so the step may have changed this one"
        tried = Experiments(context.group.rank, own, case.size, doubt)
        examined = Examined(tried=isolate_cause(tried, replayer, context.names(may_load=True), micro, case))
    return _with_bundle(context, examined, micro, case, faults)


def _look(context: Context, micro: MicroBatch, case: Case, faults: list[EvaluationFault]) -> Examined:
    """Name the samples that the outputs or the batch show, without running any of the user's code."""
    sighting = _nonfinite_rows(micro, faults) or nonfinite_samples(case) or wild_samples(case)
    lone = [0] if case.size == 1 else []
    positions = sighting.positions if sighting else lone
    samples = context.names(may_load=False).at(micro, case, positions)
    is_sharded = context.loop.support.sharded
    reason = "a sharded model is not rerun here" if is_sharded else context.why_no_rerun
    return Examined(samples, sighting.words if sighting else None, reason)


def _nonfinite_rows(micro: MicroBatch, faults: list[EvaluationFault]) -> Sighting | None:
    for key in (each.key for each in faults if each.key in (micro.output or ())):
        positions = micro.output[key].isfinite().logical_not().nonzero().flatten().tolist()
        if 0 < len(positions) < micro.size:
            return Sighting(positions, key, math.nan, f"{key} is not finite there, and is for the other samples")
    return None


def _with_bundle(
    context: Context, examined: Examined, micro: MicroBatch, case: Case, faults: list[EvaluationFault]
) -> Examined:
    """The first rank that asks writes one bundle for each key of a run."""
    incident = judge_evaluation({context.group.rank: EvaluationResult(faults, {}, examined)})
    if incident is None or not context.responder.wants("nonfinite"):
        return examined
    buffers = {name: each for name, each in context.loop.model.named_buffers() if has_values(each)}
    case = replace(case, state=buffers)
    written = context.bundles.write_first(faults[0].key, micro, case, incident, has_failed=False)
    return replace(examined, bundle=written.bundle, replay=written.evidence.replay)
