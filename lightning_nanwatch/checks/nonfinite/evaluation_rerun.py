"""Keeps the first batch of an evaluation that gave a non-finite value, and reruns it to find the line and sample."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.capture.step import MicroBatch
from lightning_nanwatch.engine.check import Context
from lightning_nanwatch.replay.peer_replay import case_for, isolate_cause
from lightning_nanwatch.replay.replayer import Result
from lightning_nanwatch.replay.sample_search import nonfinite_parts, nonfinite_positions
from lightning_nanwatch.replay.verdict import Experiments
from lightning_nanwatch.utils.batches import tensors_of

_MOST_BYTES, _MOST_BATCHES = 16 << 20, 1024  # The latest batch is kept even if it is larger.


class _Flag:
    """Whether a batch's values were all finite. On CUDA, reading it does not wait for later batches."""

    def __init__(self, values: list[Tensor]) -> None:
        self._finite, self._event = torch.stack(values).isfinite().all(), None
        if self._finite.is_cuda:
            stream = torch.cuda.current_stream(self._finite.device)
            self._finite, self._event = self._finite.to("cpu", non_blocking=True), stream.record_event()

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
        size = sum([each.numel() * each.element_size() for _, each in tensors_of(micro.batch)])
        self._kept.append((micro, _Flag(values), size))
        self._bytes += size
        while self._kept and (
            values[0].is_cpu or len(self._kept) > _MOST_BATCHES or (self._bytes > _MOST_BYTES and len(self._kept) > 1)
        ):
            self._read_oldest()

    def _read_oldest(self) -> None:
        micro, is_finite, size = self._kept.popleft()
        self._bytes -= size
        if not is_finite:
            self._bad, self._bytes = micro, 0
            self._kept.clear()

    def take(self) -> MicroBatch | None:
        """Return the first batch with a non-finite value. This waits for the device."""
        while self._kept:
            self._read_oldest()
        return self._bad


def rerun(context: Context, micro: MicroBatch, failing: Callable[[dict[str, Any], Any], list[Tensor]]) -> Experiments:
    """Rerun an evaluation's batch on this rank alone. ``failing`` picks the tensors that were not finite."""
    rank, case = context.group.rank, case_for(context.loop, micro, {})
    if context.loop.support.sharded or not context.settings.diagnosis.enabled:
        reason = "a sharded model needs every rank" if context.loop.support.sharded else "diagnose=False"
        paths = [path for path, kind in nonfinite_parts(case.batch).items() if kind != "-Inf"]
        samples = context.names.at(micro, case, nonfinite_positions(case, paths), paths) if paths else []
        return Experiments(rank, Result("threw", error=reason), samples=samples)
    replayer = context.replayer(context.loop.evaluation_function(failing), loss_suffices=True)
    own = replace(replayer.run(case), modules=[])
    doubt = "an evaluation's batches are not copied, so the step may have changed this one"
    return isolate_cause(Experiments(rank, own, case.size, doubt), replayer, context.names, micro, case)
