"""Reruns the batch of a spike, to find the samples without which there is none, and the line where it grows."""

import math
from dataclasses import dataclass, field

from lightning_nanwatch.capture.step import MicroBatch
from lightning_nanwatch.replay.growth import Place, first_growth
from lightning_nanwatch.replay.replayer import Case, Replayer, Result
from lightning_nanwatch.replay.sample_search import odd_value
from lightning_nanwatch.replay.samples.finder import SampleFinder, Symptom
from lightning_nanwatch.replay.samples.names import Sample, SampleNames


@dataclass(frozen=True)
class SpikeSearch:
    outcome: str
    comes_again: bool = False
    samples: list[Sample] = field(default_factory=list)
    value: str | None = None
    growth: tuple[Place, str] | None = None


def search_spike(
    replayer: Replayer,
    names: SampleNames,
    micro: MicroBatch,
    case: Case,
    quantity: str,
    size: float,
    level: float,
    thorough: bool = True,
) -> SpikeSearch:
    """``quantity`` is ``"loss"`` or ``"grad_norm"``. It has reached ``size`` here, and is usually ``level``."""

    def size_of(result: Result) -> float:
        return result.largest_loss if quantity == "loss" else result.grad_norm

    if (whole := replayer.run(case)).status == "threw":
        return SpikeSearch(f"the step could not be rerun ({whole.error})")
    if not size_of(whole) > 3 * level:
        return SpikeSearch(f"a rerun of the batch gives only {size_of(whole):.4g}")
    limit = math.sqrt(min(size_of(whole), size) * level)
    symptom = Symptom(lambda result: None if result.status == "threw" else not size_of(result) < limit)
    samples = SampleFinder(replayer, names, micro, case, symptom).samples(thorough)
    positions = sorted({each.position for each in samples})
    value = odd_value(case, positions) if samples else None
    if not thorough:
        outcome = "the spike comes again in a rerun, and only a run's first spikes are searched"
        return SpikeSearch(outcome, True, samples, value)
    rest = [position for position in range(case.size) if position not in positions]
    calm = replayer.measure(case.with_copies(rest)) if positions and rest else None
    growth = first_growth(replayer.measure(case), calm)
    outcome = "the spike comes again in a rerun, and the search could not tie it to a few samples"
    return SpikeSearch(outcome, True, samples, value, growth)
