"""How much skipping a run may do before it is no longer training on its data."""

from collections import deque

WINDOW = 100  # steps over which the share is taken


class SkipBudget:
    def __init__(self, in_a_row: int, share: float) -> None:
        self._in_a_row, self._share = in_a_row, share
        self._recent: deque[bool] = deque(maxlen=WINDOW - 1)
        self._streak = 0
        self.total = 0

    def note(self, skipped: bool) -> None:
        self._recent.append(skipped)
        self._streak = self._streak + 1 if skipped else 0
        self.total += skipped

    def refusal(self) -> str | None:
        """Why one more skip would be too many, if it would."""
        if self._streak >= self._in_a_row:
            return f"{self._streak + 1} steps in a row have failed, and max_consecutive_skips is {self._in_a_row}"
        if (count := sum(self._recent) + 1) > self._share * WINDOW + 1e-9:
            return f"{count} of the last {len(self._recent) + 1} steps have failed, and max_skip_share is {self._share}"
        return None
