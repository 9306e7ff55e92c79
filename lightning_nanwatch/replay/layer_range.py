"""Finds the layers in which a NaN began when a rerun does not reproduce it."""

from dataclasses import dataclass

from lightning_nanwatch.capture.buffers import Buffers
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.layers.blocks import common_module


@dataclass(frozen=True)
class LayerRange:
    module: str | None
    words: str


def locate(step: Step, buffers: Buffers, order: list[str]) -> LayerRange | None:
    """Locate the fault from the layers' own flags if they were watched, or else from BatchNorm's statistics.

    A fault damages the running statistics of every norm layer after it. If the first such layer still has finite
    channels, then no layer between it and the fault mixes channels. ``order`` lists the modules as a rerun ran them.
    """
    if first := next((name for name, flag in step.layer_flags if not flag.isfinite()), None):
        return LayerRange(first, f"the output of {first}")
    values = dict(buffers.named())
    damage = buffers.damage()
    damaged = {layer: values[name] for name, layer in buffers.statistics.items() if name in damage}
    hit = next((index for index, name in enumerate(order) if name in damaged), None)
    if not hit:
        return None
    norms = set(buffers.statistics.values())
    start = max((index for index, name in enumerate(order[:hit]) if name in norms), default=0)
    between = order[start:hit]
    evidence = f"the statistics of {order[hit]} are the first that it damaged"
    if len(between) == 1 or damaged[order[hit]].isfinite().any():
        return LayerRange(between[-1], f"the output of {between[-1]}: {evidence}")
    words = f"from {between[0]} to {between[-1]}: {evidence}. NanWatch(watch_layers=True) names the layer"
    return LayerRange(common_module(between), words)
