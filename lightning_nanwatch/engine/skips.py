"""How much skipping a run may do before it is no longer training on its data."""

from lightning_nanwatch.records.tally import Tally

WINDOW = 100  # steps over which the share is taken


class SkipBudget:
    def __init__(self, in_a_row: int, share: float, tally: Tally | None = None) -> None:
        self._in_a_row, self._share, self._tally = in_a_row, share, tally or Tally()
        self._streak = 0

    def note(self, skipped: bool) -> None:
        self._tally.recent_skips.append(skipped)
        del self._tally.recent_skips[: 1 - WINDOW]
        self._tally.skips += skipped
        self._streak = self._streak + 1 if skipped else 0

    def refusal(self) -> str | None:
        """Why one more skip would be too many, if it would."""
        recent = self._tally.recent_skips
        if self._streak >= self._in_a_row:
            return f"{self._streak + 1} steps in a row have failed, and max_consecutive_skips is {self._in_a_row}"
        if (count := sum(recent) + 1) > self._share * WINDOW + 1e-9:
            return f"{count} of the last {len(recent) + 1} steps have failed, and max_skip_share is {self._share}"
        return None
