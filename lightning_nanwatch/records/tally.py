"""The callback state that goes into checkpoints: plain numbers, so that ``weights_only=True`` loads it."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

VERSION = 1


@dataclass
class Tally:
    skips: int = 0
    rollbacks: int = 0
    overflows: int = 0
    recent_skips: list[bool] = field(default_factory=list)  # for each of the last steps, oldest first

    def to_dict(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Tally":
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})
