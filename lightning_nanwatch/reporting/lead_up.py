"""Turns the histories that were gathered for an incident into TensorBoard's curves and a heat map.

They have every step, where the usual curves have only the logged ones. They get tags of their own, since a curve in
TensorBoard cannot be given a point that is older than its last.
"""

from collections import defaultdict

import numpy as np

from lightning_nanwatch.layers.history import GRADIENT, OUTPUT, TOTALS, Grid
from lightning_nanwatch.layers.watch import LeadUp
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.reporting.loss_history import marks_of
from lightning_nanwatch.utils.medians import median

PREFIX = "nanwatch_lead_up/"
_STEPS = 128


def _first_step(lead_up: LeadUp) -> int:
    totals = lead_up.histories[lead_up.rank].grid(TOTALS)
    first = int(totals.steps[-_STEPS:][0]) if len(totals.steps) else 0
    return first if lead_up.departure is None else min(first, lead_up.departure.onset - 16)


def points(lead_up: LeadUp, rank: int) -> dict[int, dict[str, float]]:
    """One rank's values by step and tag, in the order of the steps."""
    history = lead_up.histories[rank]
    grids = {"": history.grid(TOTALS), "grad_norm/": history.grid(GRADIENT)}
    outputs = history.grid(OUTPUT)
    if lead_up.departure is not None and (name := lead_up.departure.name) in outputs.names:
        grids["output/"] = Grid(outputs.steps, [name], outputs.column(name)[:, None])
    first = _first_step(lead_up)
    found: dict[int, dict[str, float]] = defaultdict(dict)
    for prefix, grid in grids.items():
        for step, row in zip(grid.steps.tolist(), grid.values.tolist(), strict=True):
            if step >= first:
                values = zip(grid.names, row, strict=True)
                found[step] |= {
                    f"{PREFIX}{prefix}{name}": each for name, each in values if not (prefix and each != each)
                }
    return dict(sorted(found.items()))


def picture(lead_up: LeadUp, incident: Incident) -> bytes | None:
    from lightning_nanwatch.reporting.drawing import figures, heat_maps  # matplotlib is slow to import.

    own = lead_up.histories[lead_up.rank].grid(GRADIENT)
    if not own.values.size:
        return None
    others = [each.grid(GRADIENT, own).values for rank, each in lead_up.histories.items() if rank != lead_up.rank]
    peers = median(others, axis=0).T if others and not lead_up.is_shared else None
    norms = np.ma.array(own.values.T, mask=np.isnan(own.values.T))
    module = lead_up.departure.module if lead_up.departure else None
    heat_map = heat_maps.of_layers(lead_up.rank, own.names, own.steps, norms, peers, module)
    axis = figures.StepAxis(max(_first_step(lead_up), int(own.steps[0])), int(own.steps[-1]), marks_of(incident))
    return heat_maps.card(heat_map, axis)
