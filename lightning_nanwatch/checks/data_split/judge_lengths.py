"""Words the incidents for ranks whose epochs or runs do not end together."""

import math

from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident, by_rank, name_ranks
from lightning_nanwatch.records.progress import Progress

_REMEDIES = {
    "should_stop": "set it on every rank, as with trainer.strategy.reduce_boolean_decision(stop, all=False)",
    "max_steps": "step the optimizers equally often on every rank, or bound the run by epochs or time",
}


def unequal_lengths(lengths: dict[int, float]) -> Incident | None:
    """Note unequal epoch lengths. Such a run can finish if steps or time end it and no epoch ends in a collective."""
    counts = {rank: int(length) for rank, length in lengths.items() if math.isfinite(length)}
    if len(set(counts.values())) < 2:
        return None
    fewest = min(counts.values())
    evidence = Evidence(
        found=f"Batches in an epoch: {by_rank(counts)}",
        remedy="The run can finish only if max_steps or max_time ends it, and no rank validates, saves or syncs a "
        f"metric at the end of its own epoch. Otherwise pass Trainer(limit_train_batches={fewest})",
    )
    ranks = sorted(rank for rank, count in counts.items() if count == fewest)
    summary = "Ranks have different numbers of batches"
    return Incident("uneven_batches", summary, ranks, "note", cause="data", evidence=evidence)


def ended_alone(ranks: list[int], progress: Progress) -> Incident:
    """Report ranks that have ended at ``progress`` while the others went on to a batch that needs them."""
    if progress.ends_on in _REMEDIES:
        what = "trainer.should_stop is set" if progress.ends_on == "should_stop" else "max_steps was reached"
        found = f"{what} on {name_ranks(ranks)}, and the other ranks have gone on"
        evidence = Evidence(found=found, remedy=_REMEDIES[progress.ends_on])
        return Incident("uneven_batches", "A rank stopped training before the others", ranks, evidence=evidence)
    count = progress.batches
    evidence = Evidence(
        found=f"{name_ranks(ranks)} had {count} batches in this epoch, and the other ranks have more",
        reason="the other ranks have gone on to their next batch, and would wait there for ever",
        remedy=f"give every rank the same number of batches, or pass Trainer(limit_train_batches={count})",
    )
    return Incident(
        "uneven_batches", "A rank ran out of data before the others", ranks, cause="data", evidence=evidence
    )
