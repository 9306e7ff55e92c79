"""Tells a layer that is never used from one that a branch has skipped, and from a loss that is cut off."""

from dataclasses import dataclass

from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident, by_rank, listed, module_of


@dataclass(frozen=True)
class Missing:
    """The parameters that got no gradient in one rank's backward pass."""

    names: list[str]
    is_everything: bool
    frozen: list[str]  # These were frozen after DDP had wrapped the model.
    had_gradients: bool  # An earlier backward pass has given every parameter a gradient.
    collectives: int  # The rank had begun this many when the pass ended.


def by_module(names: list[str]) -> str:
    """List parameters by their module.

    >>> by_module(["head.weight", "head.bias", "scale"])
    'head (weight, bias), scale'
    """
    modules: dict[str, list[str]] = {}
    for name in names:
        module, _, own = name.rpartition(".")
        modules.setdefault(module or own, []).extend([own] if module else [])
    return listed((f"{module} ({listed(own, 4)})" if own else module for module, own in modules.items()), 6)


def unused_parameters(missing: dict[int, Missing], world_size: int, finds_unused: bool, is_static: bool) -> Incident:
    first = next(iter(missing.values()))
    lists = {r: "every parameter" if each.is_everything else by_module(each.names) for r, each in missing.items()}
    if first.is_everything:
        cause = "the loss is cut off from the model, as when a step returns a new tensor after it has caught an error"
        remedy = (
            "keep the loss tied to the model, as with `sum(p.sum() for p in self.parameters()) * 0`, or skip the step "
            "on all ranks. find_unused_parameters=True does not help here"
        )
    elif first.frozen:
        cause = f"{by_module(first.frozen)} was frozen after DDP had wrapped the model, as toggle_optimizer also does"
        remedy = "pass find_unused_parameters=True, or freeze it before training begins if it should never train"
    elif is_static:
        cause = "static_graph=True needs the same parameters to be used at every step, and a branch has skipped these"
        remedy = "pass find_unused_parameters=True to DDP in place of static_graph=True"
    elif finds_unused:
        cause = "these took part in an output of the step, but not in the loss that went into the backward pass"
        remedy = "detach the outputs that are not part of the loss. find_unused_parameters=True is on already"
    elif first.had_gradients or len(missing) < world_size or len(set(lists.values())) > 1:
        when = "at earlier steps" if first.had_gradients else "on other ranks"
        cause = f"a branch has skipped them in this step, for they got gradients {when}"
        remedy = (
            'pass find_unused_parameters=True, as strategy="ddp_find_unused_parameters_true" does, or add 0 times '
            "their sum to the loss"
        )
    else:
        cause = "they have never been used: the loss has not depended on them on any rank"
        remedy = (
            "remove them, or freeze them with requires_grad_(False); if they should train, look for a detach. "
            "find_unused_parameters=True is needed only if later steps use them, and slows every step"
        )
    return Incident(
        "unused_parameters",
        "DDP waits for gradients that were never made",
        sorted(missing),
        origin="backward",
        path=first.names[0] if first.names else None,
        module=(module_of(first.names[0])) if first.names and not first.is_everything else None,
        action="raise",
        evidence=Evidence(found=f"no gradient for {by_rank(lists)}", why=cause, remedy=remedy),
    )
