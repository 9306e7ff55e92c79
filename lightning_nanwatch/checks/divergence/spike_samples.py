"""Reruns the batch of a spike, to find the samples without which there is none."""

import math
import time
from dataclasses import dataclass, field, replace

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.checks.divergence.outliers import LOSS
from lightning_nanwatch.checks.divergence.spikes import Spike
from lightning_nanwatch.engine.check import Context
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.replay.peer_replay import case_of, obstacle
from lightning_nanwatch.replay.replayer import Replayer, Result
from lightning_nanwatch.replay.sample_finder import SampleFinder, Symptom
from lightning_nanwatch.replay.sample_names import Sample, with_samples
from lightning_nanwatch.replay.sample_search import odd_value


@dataclass(frozen=True)
class _Search:
    outcome: str
    batch_idx: int | None = None
    samples: list[Sample] = field(default_factory=list)
    value: str | None = None


def with_spike_samples(
    context: Context, step: Step, spike: Spike, incident: Incident, seconds: float, thorough: bool
) -> Incident:
    """Return the incident with its samples, or with the reason why it has none. This is collective."""
    group, watcher = context.group, context.watcher
    replayer = Replayer(context.loop.step_function, group.device, time.monotonic() + seconds)

    def size_of(result: Result) -> float:
        return result.largest_loss if spike.quantity == LOSS else result.grad_norm

    def search() -> _Search:
        losses = [0.0 if each.loss is None else abs(float(each.loss)) for each in step.micro_batches]
        index = losses.index(max(losses))
        micro, case = step.micro_batches[index], case_of(watcher, step, index)
        if reason := obstacle(watcher, micro):
            return _Search(reason)
        if (whole := replayer.run(case)).status == "threw":
            return _Search(f"the step could not be rerun ({whole.error})")
        limit = math.sqrt(min(size_of(whole), spike.size * len(losses)) * spike.level)
        if not size_of(whole) > 3 * spike.level:
            return _Search(f"a rerun of the batch on rank {group.rank} gives only {size_of(whole):.4g}")
        symptom = Symptom(lambda result: None if result.status == "threw" else not size_of(result) < limit)
        finder = SampleFinder(replayer, context.names, micro, case, symptom)
        samples = [lone] if (lone := finder.lone_sample()) else finder.find(thorough)[0]
        value = odd_value(case, sorted({each.position for each in samples})) if samples else None
        outcome = (
            "the search could not tie it to a few samples" if thorough else "only a run's first spikes are searched"
        )
        return _Search(f"the spike comes again in a rerun, and {outcome}", micro.batch_idx, samples, value)

    with watcher.paused_for("diagnosis"):
        searches = replayer.gather(group, "the spike's samples", spike.ranks, search)
    found = {rank: each for rank, each in searches.items() if each.samples}
    if not found:
        reason = next((each.outcome for each in searches.values()), "the step could not be rerun")
        return incident.with_details(Cause=f"unknown: {reason}")
    rank, first = next(iter(found.items()))
    samples = [sample for each in found.values() for sample in each.samples]
    incident = with_samples(replace(incident, cause="data", batch_idx=first.batch_idx), samples, rank)
    cause = "data: the spike comes again in a rerun, and goes away without this data"
    return incident.with_details(Value=first.value, Cause=cause, Next="repair or remove this data")
