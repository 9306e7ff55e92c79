"""The result of ``nanwatch parity -- COMMAND``, as text and as JSON."""

from dataclasses import dataclass
from typing import Any

from lightning_nanwatch.parity.command.recipe import Recipe
from lightning_nanwatch.parity.differences import Difference, exact_ratio, spelled
from lightning_nanwatch.parity.report import labelled

_RECIPE = ("global_batch", "updates_per_epoch", "learning_rate")


@dataclass(frozen=True)
class CommandReport:
    ranks: int
    differences: list[Difference]
    recipes: tuple[Recipe, Recipe]  # One device's comes first.
    advice: list[str]
    compared: str
    notes: list[str]

    @property
    def ok(self) -> bool:
        return not self.differences

    def to_json(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "differences": [each.to_json() for each in self.differences],
            "recipe": {name: [getattr(each, name) for each in self.recipes] for name in _RECIPE},
            "devices": self.ranks,
            "compared": self.compared,
            "advice": self.advice,
            "notes": self.notes,
        }

    def text(self) -> str:
        verdict = "agree with" if self.ok else "differ from"
        but = ", but the recipe differs" if self.ok and self.advice else ""
        lines = [f"NanWatch parity: the maths on {self.ranks} devices {verdict} one device's{but}."]
        for why in dict.fromkeys(each.why for each in self.differences):
            rows = [(each.what.capitalize(), self._line(each)) for each in self.differences if each.why == why]
            lines += ["", *labelled([*rows, ("Cause", why.explanation), ("Next", why.remedy)])]
        lines += ["", f"  {'Recipe':<22}{'1 device':>12}{f'{self.ranks} devices':>12}"]
        for name in _RECIPE:
            values = [getattr(each, name) for each in self.recipes]
            cells = "".join(f"{'unknown' if each is None else format(each, 'g'):>12}" for each in values)
            lines.append(f"    {name.replace('_', ' '):<20}{cells}")
        rows = [*(("Next", each) for each in self.advice), ("Compared", self.compared)]
        return "\n".join([*lines, "", *labelled(rows), *(line for each in self.notes for line in _note(each))])

    def _line(self, difference: Difference) -> str:
        exact = exact_ratio(difference.ratio, self.ranks)
        line = f"ratio {difference.ratio:.4g}" + (f", which is {exact}" if exact else "")
        if abs(difference.error - abs(difference.ratio - 1)) > 0.02 * difference.error:
            line += f", error {difference.error:.2g}"
        if difference.name is None:
            return line
        return (
            f"{difference.name!r}: {line}"
            if difference.what == "logged"
            else f"{line}, first in {spelled(difference.name)}"
        )


def _note(text: str) -> list[str]:
    """Its further lines are the command's own output."""
    first, *others = text.splitlines()
    return [*labelled([("Note", first)]), *(" " * 12 + each for each in others)]
