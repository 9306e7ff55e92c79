"""The result of ``check_parity``."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

from lightning_nanwatch.parity.differences import Difference, ParityError
from lightning_nanwatch.parity.judge_step import batchnorm_effect, judge_step
from lightning_nanwatch.parity.measured import Measured


@dataclass(frozen=True)
class ParityReport:
    """The result of ``check_parity``. The page ``docs/parity.md`` describes each field.

    ``ok`` says whether the gradients agree to within rounding, and ``message`` explains any difference.
    """

    ok: bool
    gradient_ratio: float
    gradient_error: float
    module: str | None
    cause: str | None
    single_loss: float
    rank_losses: tuple[float, ...]
    split: tuple[int, ...]
    message: str = ""
    differences: tuple[Difference, ...] = ()

    @property
    def parallel_loss(self) -> float:
        return fmean(self.rank_losses)

    def __str__(self) -> str:
        return self.message


def compare(
    whole: Measured, ranks: list[Measured], shares: list[Any], sizes: list[int], synced: list[Measured] | None = None
) -> ParityReport:
    """``synced`` is the ranks' step once more, with synced BatchNorm, if they have layers that are not."""
    verdict = judge_step(whole, ranks, shares, sizes)
    if not any(each.any() for step in (whole, ranks[0]) for each in step.gradients.values()):
        raise ParityError("Every gradient is zero or missing on this batch, so there is nothing to compare.")
    n = len(ranks)
    differences = verdict.differences()
    rows = [
        ("Batch", f"{sum(sizes)} samples, split {' + '.join(map(str, sizes))}"),
        ("Loss", f"{verdict.single_loss:.6g} on one device, {fmean(verdict.rank_losses):.6g} averaged over the ranks"),
        ("Gradient", f"ratio {verdict.ratio:.4f} ({n} devices over one), error {verdict.error:.2g}"),
    ]
    if verdict.is_in_output:
        rows.append(("Module", f"{verdict.module} is the first whose output differs"))
    elif verdict.module:
        rows.append(
            ("Module", f"no output differs; from the last module back, {verdict.module}'s gradient is the first")
        )
    rows += [row for each in verdict.causes for row in (("Cause", each.explanation), ("Next", each.remedy))]
    if synced and verdict.causes and verdict.causes[0].name == "batchnorm":
        rest = judge_step(whole, synced, shares, sizes)
        differences = [batchnorm_effect(ranks[0], synced[0], n), *rest.differences()]
        left = f"the ratio is {rest.ratio:.4f} and the error {rest.error:.2g}" if rest.causes else "the gradients agree"
        rows.append(("Then", f"with synced BatchNorm, {left}"))
        rows += [row for each in rest.causes for row in (("Cause", each.explanation), ("Next", each.remedy))]
    if verdict.causes and whole.uncontrolled:
        rows.append(("Caution", f"randomness from {', '.join(sorted(whole.uncontrolled))} is still in the comparison"))
    title = f"NanWatch parity: {n} devices {'differ from' if verdict.causes else 'match'} one device on this batch."
    return ParityReport(
        ok=not verdict.causes,
        gradient_ratio=verdict.ratio,
        gradient_error=verdict.error,
        module=verdict.module,
        cause=next((each.name for each in verdict.causes), None),
        single_loss=verdict.single_loss,
        rank_losses=verdict.rank_losses,
        split=tuple(sizes),
        message="\n".join([title, "", *labelled(rows)]),
        differences=tuple(differences),
    )


def labelled(rows: Iterable[tuple[str, str]]) -> list[str]:
    wrap = partial(textwrap.wrap, width=108, subsequent_indent=" " * 12, break_on_hyphens=False)
    return [line for label, text in rows for line in wrap(text, initial_indent=f"  {label:<10}")]
