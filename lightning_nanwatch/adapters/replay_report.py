"""Words the result of replaying a bundle."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_nanwatch.adapters.lightning.bare_trainer import EVALUATIONS
from lightning_nanwatch.records.bundle import Bundle
from lightning_nanwatch.records.incident import listed
from lightning_nanwatch.records.redaction import redact
from lightning_nanwatch.replay.device_comparison import OpRecord, first_difference
from lightning_nanwatch.replay.index_checks import OutOfRangeError
from lightning_nanwatch.replay.replayer import Result
from lightning_nanwatch.replay.samples.names import Sample
from lightning_nanwatch.replay.sites import Site
from lightning_nanwatch.replay.verdict import origin_at, origin_of

_SAME_LOSS = 0.05


@dataclass(frozen=True)
class ReplayReport:
    """The result of ``replay_bundle``.

    ``outcome`` is ``"reproduced"``, ``"fixed"`` or ``"not reproduced here"``, and ``message`` explains it. If the
    failure was reproduced and traced to an op, ``module`` and ``source`` say where that op ran. ``samples`` are those
    without which it passes, in the form that an incident has.
    """

    outcome: str
    message: str
    module: str | None = None
    source: str | None = None
    samples: list[dict[str, Any]] = field(default_factory=list)

    def __str__(self) -> str:
        return self.message


def reproduced(what: str, rows: dict[str, str | None], site: Site, samples: list[Sample]) -> ReplayReport:
    if samples:
        rows["Sample"] = "\n".join(each.words(each.rank) for each in samples[:8])
    lines = [f"  {label:<8} " + text.replace("\n", "\n" + " " * 11) for label, text in rows.items() if text]
    message = redact("\n".join([f"Reproduced: {what}", "", *lines]).rstrip())
    return ReplayReport("reproduced", message, site.module, site.source, [each.entry() for each in samples])


def failure(
    bundle: Bundle, result: Result, samples: list[Sample], step: str, setting: str, doubts: list[str]
) -> ReplayReport | None:
    if (site := result.raised_at) is not None:
        error = result.error.removeprefix(f"{OutOfRangeError.__name__}: ")
        rows: dict[str, str | None] = {"Found": error, "Origin": f"{site.source}\n    {site.code}"}
        return reproduced(f"{step} raises {setting}.", rows, site, samples)
    if result.status != "failed":
        return None
    reached = bundle.incident["path"] if bundle.incident["stage"] in EVALUATIONS else result.reached
    what = f"{step} gives a non-finite {reached} {setting}."
    what += "".join(f" Note that {each}." for each in doubts if "frozen" in each)
    if bundle.numbers:
        what += f" As in the run, {listed((f'{n} is {v}' for n, v in bundle.numbers.items()), 3)}."
    if (first := result.first_nonfinite) is None:
        return reproduced(what, {}, Site(), samples)
    found, remedy = first.pattern or (None, None)
    return reproduced(what, {"Origin": origin_of(first)[1], "Found": found, "Next": remedy}, first.site, samples)


def passed(bundle: Bundle, step: str, setting: str, is_as_recorded: bool, doubts: list[str]) -> ReplayReport:
    if not is_as_recorded:
        doubts.append(f"it failed on {bundle.device_type} in {bundle.precision}")
    if bundle.incident["cause"] not in ("data", "computation", "precision"):
        doubts.append(f"the recorded cause is {bundle.incident['cause']!r}, so a pass says nothing about the code")
    if doubts:
        message = f"Not reproduced here: {step} passes {setting}, but {'; '.join(doubts)}."
        return ReplayReport("not reproduced here", message)
    return ReplayReport("fixed", f"Fixed: {step} now passes {setting}, the device type and precision it failed in.")


def outlier(recorded: float, result: Result, step: str, setting: str) -> ReplayReport:
    """Hold the loss of an outlier's batch against the one that its rank got in the run."""
    both = "add a second --device to compare the two op by op"
    if math.isclose(recorded, result.loss, rel_tol=_SAME_LOSS, abs_tol=1e-9):
        remedy = (
            f"look at this rank's data, and at code that depends on the rank. If this is the suspect device, {both}"
        )
        return reproduced(f"{step} gives the same loss of {recorded:.4g} {setting}.", {"Next": remedy}, Site(), [])
    found = f"{step} gives a loss of {result.loss:.4g} {setting}, and gave {recorded:.4g} in the run"
    remedy = f"Suspect that rank's device, or code that ran only there. On its host, {both}"
    return ReplayReport("not reproduced here", f"Not reproduced here: {found}. {remedy}.")


def comparison(step: str, devices: list[str], records: list[OpRecord], first: ReplayReport) -> ReplayReport:
    """Hold each device against the first, whose own report is given."""
    differences = [first_difference(records[0], each) for each in records[1:]]
    differing = [(name, each) for name, each in zip(devices[1:], differences, strict=True) if each is not None]
    if not differing:
        agreed = f"{' and '.join(devices)} agree, up to rounding, on each op of {step}."
        return replace(first, message=f"{agreed}\n{first.message}")
    other, found = min(differing, key=lambda each: each[1].is_random)
    place = found.place
    if found.is_random:
        words = origin_at(place.op, place.site, place.backward, "")[1].partition("\n")[0]
        agreed = f"{devices[0]} and {other} agree until they draw other random numbers, at {words}."
        return replace(first, message=f"{agreed} The rest cannot be compared.\n{first.message}")
    figures = (
        "only one result holds a NaN or an Inf"
        if math.isinf(found.share)
        else f"the results differ by {found.share:.1%}"
    )
    if found.only_on is not None:
        figures = f"this op runs only on {(devices[0], other)[found.only_on]}, and after it {figures}"
    rows: dict[str, str | None] = {"Origin": origin_at(place.op, place.site, place.backward, figures)[1]}
    if len(devices) > 2:
        are_alike = all(first_difference(records[1], each) is None for each in records[2:])
        odd = [devices[0]] if len(differing) == len(differences) and are_alike else [name for name, _ in differing]
        rows["Found"] = (
            f"the odd one out is {listed(odd)}" if len(odd) == 1 else f"{listed(odd)} differ from {devices[0]}"
        )
    rows["Next"] = "run `nanwatch doctor`" + "; a third --device shows which of the two is wrong" * (len(devices) == 2)
    return reproduced(f"{step} gives other values on {other} than on {devices[0]}.", rows, place.site, [])
