"""Finds NaN in the validation of an observed loop. Each rank reports alone, since only one of them may validate."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from lightning_nanwatch.capture.buffers import Buffers
from lightning_nanwatch.capture.events import OutputSeen, OutputsEnded, on_event
from lightning_nanwatch.checks.nonfinite.judge_evaluation import EvaluationFault, EvaluationResult, judge_evaluation
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.finding import Finding
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.user_code import code_at, short
from lightning_nanwatch.replay.samples.names import Sample, with_samples

_READ_EVERY = 1024  # This many flags are kept on the device between host syncs.


def _bad_rows(output: Tensor, rows: int) -> Tensor:
    """A flag for each sample, or one for all. The maximum ignores the -Inf of a masked logit."""
    has_rows = output.ndim and len(output) == rows
    largest = output[..., None].amax(list(range(1, output.ndim + 1))) if has_rows else output.amax()
    return ~(largest < torch.inf)


class ScriptEvaluationCheck(Check):
    kind = "nonfinite"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._pending: list[OutputSeen] = []  # Each has its flags in place of its output.
        self._first: OutputSeen | None = None
        self._count = 0

    @on_event
    def _note(self, event: OutputSeen) -> None:
        flags = _bad_rows(event.output, len(event.indices))
        self._pending.append(event._replace(output=flags.to(self.loop.device, non_blocking=True)))
        if len(self._pending) >= _READ_EVERY:
            self._read()

    def _read(self) -> None:
        pending = self._pending
        self._pending = []
        is_bad = torch.stack([each.output.any() for each in pending]).tolist() if pending else []
        for seen in (each for each, bad in zip(pending, is_bad, strict=True) if bad):
            self._first = self._first or seen
            self._count += (seen.key, seen.line) == (self._first.key, self._first.line)

    @on_event
    def _report(self, event: OutputsEnded) -> Iterator[Finding]:
        self._read()
        if (first := self._first) is None:
            return
        incident = self._incident(first, self._count)
        self._first = None
        self._count = 0
        with self.group.alone():
            yield Finding(incident, ("evaluation", first.key, first.line))

    def _incident(self, first: OutputSeen, count: int) -> Incident:
        rank = self.group.rank
        damage = Buffers(self.loop.model, self.loop.device).damage()
        incident = judge_evaluation(
            {rank: EvaluationResult([EvaluationFault(first.key, first.batch_idx, 0, count)], damage)}
        )
        assert incident is not None
        origin = f"{first.key}" + (f", in {count} batches" if count > 1 else "")
        origin += "" if first.line is None else f", {short(*first.line)}\n    {code_at(*first.line)}"
        incident = replace(incident, stage="validate", source=first.line and short(*first.line))
        incident = incident.with_evidence(origin=origin)
        if damage:
            return incident
        incident = incident.with_evidence(buffers="finite on this rank", reason="an evaluation is not rerun")
        rows = first.output.nonzero().flatten().tolist() if first.output.ndim else []
        if not 0 < len(rows) < max(len(first.indices), 2):
            return incident
        samples = [Sample(rank, row, first.indices[row]) for row in rows]
        return with_samples(incident, samples, rank).with_evidence(remedy="look at this data")
