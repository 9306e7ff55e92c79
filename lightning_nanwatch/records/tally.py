"""The callback state that goes into checkpoints. It holds only plain values, so ``weights_only=True`` can load it."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from typing import Any

VERSION = 2
_COUNTS = ("skips", "rollbacks", "overflows", "recent_skips")


@dataclass
class Tally:
    skips: int = 0
    rollbacks: int = 0
    overflows: int = 0
    recent_skips: list[bool] = field(default_factory=list)  # It has an entry for each recent step, oldest first.
    #: What each part of the pack has learnt of the run so far, by its name. Version 1 has none.
    histories: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: During a run, these give the histories as they are now.
    sources: dict[str, Callable[[], dict[str, Any]]] = field(default_factory=dict, compare=False)

    def settle(self) -> None:
        """The run is over. Keep its histories, and let go of their sources."""
        try:
            self.histories = self._current()
        finally:
            self.sources = {}

    def _current(self) -> dict[str, dict[str, Any]]:
        return self.histories | {name: source() for name, source in self.sources.items()}

    def to_dict(self) -> dict[str, Any]:
        counts = {name: copy(getattr(self, name)) for name in _COUNTS}
        return {"version": VERSION, **counts, "histories": self._current()}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Tally":
        return cls(**{name: stored[name] for name in (*_COUNTS, "histories") if name in stored})
