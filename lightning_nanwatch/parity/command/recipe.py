"""The global batch, the updates in an epoch and the learning rate that a script gives on one device and on N."""

import math
from dataclasses import dataclass
from itertools import pairwise

from lightning_nanwatch.parity.probe.trace import Trace


@dataclass(frozen=True)
class Recipe:
    batch_size: int  # This is one rank's.
    global_batch: int
    updates_per_epoch: int | None
    learning_rate: float | None
    first_rates: list[float]

    @classmethod
    def of(cls, traces: list[Trace]) -> "Recipe":
        first = traces[0]
        readings = [each.readings[each.main] for each in traces if each.main is not None]
        sizes = [each.batch_size for each in readings] or [each.batch_size for each in traces]
        batches = _batches_per_update(first)
        length = readings[0].length if readings else None
        limit = first.batch_limit
        if isinstance(limit, int):
            length = min(limit, length or limit)
        elif length is not None:
            length = int(length * limit)
        updates = None if length is None else math.ceil(length / batches)
        return cls(sizes[0], sum(sizes) * batches, updates, first.base_rate, first.rates)


def _batches_per_update(trace: Trace) -> int:
    """A loop may read ahead, so only the count between two updates is sure. An epoch's last update may have fewer."""
    between = [after - before for before, after in pairwise(trace.fetches)]
    return max(between) if any(between) and trace.main is not None else trace.passes[0] or 1


def advice(one: Recipe, many: Recipe, ranks: int, is_unsharded: bool) -> list[str]:
    """Say what would make the two runs alike."""
    said = []
    if is_unsharded:
        said.append("Every rank trains on the same samples. Give the loader a DistributedSampler.")
    elif one.global_batch != many.global_batch:
        share = one.global_batch * many.batch_size / many.global_batch
        smaller = f"give each rank a batch of {share:g} in place of {many.batch_size}, or " * share.is_integer()
        fewer = (many.updates_per_epoch or 0) < (one.updates_per_epoch or 0)
        effect = "make fewer updates in an epoch, on larger batches" if fewer else "have another global batch"
        said.append(
            f"{ranks} devices {effect}, which alone can change the result. To make the runs alike, {smaller}train "
            f"one device with a global batch of {many.global_batch}."
        )
    elif one.updates_per_epoch != many.updates_per_epoch:
        said.append("An epoch has another number of updates. To make the runs alike, train both for as many updates.")
    if one.learning_rate and many.learning_rate and not math.isclose(one.learning_rate, many.learning_rate):
        said.append(
            f"The script multiplies its learning rate by {many.learning_rate / one.learning_rate:.3g} on {ranks} "
            "devices. With the same global batch, use the same rate."
        )
    elif not all(math.isclose(a, b, rel_tol=1e-3) for a, b in zip(one.first_rates, many.first_rates, strict=False)):
        ours, theirs = (", ".join(f"{rate:.3g}" for rate in each.first_rates[:4]) for each in (one, many))
        said.append(
            f"The schedule runs at another pace: the first rates are {ours} on one device, and {theirs} on {ranks}. "
            "With the same global batch, step it once for each update, over as many updates."
        )
    return said
