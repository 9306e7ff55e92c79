"""Judges whether a schedule's length is off by the number of ranks."""

from lightning_nanwatch.checks.schedule.lengths import Length
from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident

_FEWEST_STEPS = 5


def _is_near(first: float, second: float) -> bool:
    """The margin allows for a short last batch, and for a warm-up that was or was not counted."""
    return abs(first - second) <= 0.12 * second


def schedule_mismatch(
    name: str, lengths: list[Length], steps: int, ranks: int, accumulation: int = 1
) -> Incident | None:
    """``lengths`` are the ways to read how long the schedule was meant to be."""
    if steps < _FEWEST_STEPS or any(_is_near(each.steps, steps) for each in lengths):
        return None
    for length in lengths:
        if any(_is_near(length.steps, steps * ranks * each) for each in (1, accumulation)):
            effect = "the steps were counted for one device, so the run ends before the schedule does"
        elif length.spans_the_run and _is_near(length.steps * ranks, steps):
            effect = "the steps were divided by the number of ranks twice, so the schedule ends long before the run"
        else:
            continue
        evidence = Evidence(
            found=f"{name} is planned for {length.steps} steps, and the run will take {steps} on {ranks} ranks",
            why=f"it looks as if {effect}",
            remedy="take its length from trainer.estimated_stepping_batches",
        )
        return Incident("schedule_mismatch", "The learning-rate schedule does not fit the run", evidence=evidence)
    return None
