"""Tells the ordinary overflows of a ``GradScaler`` from those that no loss scale will cure."""

from dataclasses import replace

import numpy as np

from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.table import Table

#: Gradients that overflow below this scale would overflow with no scaler at all.
SUSPECT_SCALE = 1.0
#: Below this, float16 gradients have lost most of their range, and the run has stopped learning.
HOPELESS_SCALE = 2.0**-10


def is_ordinary_overflow(table: Table, compressed: bool, sharded: bool) -> bool:
    """Return whether only scaled gradients are non-finite, so that the scaler will skip the step on every rank.

    Args:
        compressed: A communication hook may narrow the gradients, so finite ones can overflow on the way.
        sharded: FSDP reduces in float16, and a sum that overflows there reaches only the rank with that shard.
    """
    if table.high("unmeasured") or not table.finite("loss", "buffers", "weights"):
        return False
    overflowed_on_the_way = compressed and not np.isfinite(table["other_norms"]).any()
    return sharded or overflowed_on_the_way or not table.finite("grad_norm")


def collapsing(incident: Incident, scale: float, overflows: int, stops: bool) -> Incident:
    """Reword the incident of an overflow at a loss scale that is already too small."""
    found = f"gradients overflow even at a loss scale of {scale:g}, after {overflows} overflows in all"
    severity, action = ("error", "raise") if stops else ("warning", "warn")
    reworded = replace(incident, summary="Collapsing loss scale", severity=severity, action=action)
    return reworded.with_evidence(scale=found)
