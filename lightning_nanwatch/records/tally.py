"""The callback state that goes into checkpoints. It holds only plain numbers, so ``weights_only=True`` can load it."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

VERSION = 1


@dataclass
class Tally:
    skips: int = 0
    rollbacks: int = 0
    overflows: int = 0
    recent_skips: list[bool] = field(default_factory=list)  # It has an entry for each recent step, oldest first.

    def to_dict(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Tally":
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})
