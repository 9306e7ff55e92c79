"""The record of one incident, the exception that carries it, and helpers that word its message."""

import json
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import datetime, timezone
from typing import Any

from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.redaction import redact_all

SCHEMA = 1

#: Every kind of incident, with the severity that it has unless its check gives another.
KINDS = {
    "nonfinite": "error",
    "exception": "error",
    "uneven_batches": "error",
    "hang": "error",
    "collective_mismatch": "error",
    "unused_parameters": "error",
    "device_fault": "error",
    "link_fault": "error",
    "launch_mismatch": "error",
    "checkpoint_mismatch": "warning",
    "shared_write": "warning",
    "straggler": "warning",
    "duplicate_data": "warning",
    "split_mismatch": "warning",
    "repeated_order": "warning",
    "batch_mismatch": "warning",
    "small_batch": "warning",
    "rank_outlier": "warning",
    "loss_spike": "warning",
    "replica_drift": "warning",
    "schedule_mismatch": "warning",
    "partial_eval": "note",
    "sampler_replaced": "note",
    "padded_eval": "note",
    "shared_rng": "note",
}


@dataclass(frozen=True)
class Incident:
    """One line of ``incidents.jsonl``. The fields are described in ``docs/incidents.md``."""

    schema: int = field(default=SCHEMA, kw_only=True)
    kind: str
    summary: str = ""
    ranks: list[int] = field(default_factory=list)
    severity: str = ""
    time: str | None = None
    stage: str = ""
    step: int | None = None
    onset: int | None = field(default=None, kw_only=True)
    epoch: int | None = None
    batch_idx: int | None = None
    world_size: int = 1
    devices: list[dict[str, Any]] = field(default_factory=list)
    origin: str | None = None
    cause: str = "unknown"
    path: str | None = None
    samples: list[dict[str, Any]] = field(default_factory=list)
    module: str | None = None
    source: str | None = None
    action: str = "warn"
    count: int = 1
    bundle: str | None = None
    checkpoint: str | None = None
    details: dict[str, str] = field(default_factory=dict)
    message: str = ""
    #: The log does not store this. It has ``details``, which are the same facts in words.
    evidence: Evidence = field(default=Evidence(), compare=False, repr=False)

    def __post_init__(self) -> None:
        if rows := self.evidence.rows(self.cause):
            object.__setattr__(self, "details", rows)

    def with_evidence(self, **facts: Any) -> "Incident":
        """Return a copy with these fields of its evidence set. One that is None or empty is left as it was."""
        given = {name: fact for name, fact in facts.items() if fact}
        return replace(self, evidence=replace(self.evidence, **given))

    def because(self, cause: str, reason: str, **facts: Any) -> "Incident":
        """Return a copy with this cause, and the reason for saying so."""
        return replace(self, cause=cause).with_evidence(reason=reason, **facts)

    def redacted(self) -> "Incident":
        """Return a copy that is safe to write down and to pass on."""
        evidence = Evidence(**redact_all(vars(self.evidence)))
        return replace(self, **redact_all(self.to_dict()), evidence=evidence)

    def to_dict(self) -> dict[str, Any]:
        stored = asdict(self)
        del stored["evidence"]
        return stored

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), allow_nan=False)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Incident":
        """Build an incident from stored values, ignoring any fields that a later release has added."""
        stored = {each.name for each in fields(cls)} - {"evidence"}
        return cls(**{name: values[name] for name in stored if name in values})


class NanWatchError(RuntimeError):
    """Raised on every rank when a run is stopped. The whole report is ``incident.message``."""

    def __init__(self, incident: Incident) -> None:
        super().__init__(incident)
        self.incident = incident

    def __str__(self) -> str:
        # This is one line because every rank's traceback ends with it. Rank 0 has printed the full report.
        incident = self.incident
        where = f" on {name_ranks(incident.ranks)}" if incident.ranks else ""
        line = f", {incident.source}" if incident.source else ""
        cause = f", cause: {incident.cause}" if incident.cause != "unknown" else ""
        return f"{incident.summary}{where} at step {incident.step} ({incident.kind}{cause}{line})"


def utc_now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds")


def listed(items: Iterable[object], most: int = 8) -> str:
    """Join items for a message, cutting a long list short.

    >>> listed(range(5), most=3)
    '0, 1, 2 and 2 more'
    """
    words = [str(item) for item in items]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")


def name_ranks(ranks: Iterable[int]) -> str:
    """Name ranks for a message.

    >>> name_ranks([1]), name_ranks([0, 2])
    ('rank 1', 'ranks 0, 2')
    """
    ranks = list(ranks)
    return f"rank{'s' if len(ranks) != 1 else ''} {listed(ranks)}"


def by_rank(values: Mapping[int, object]) -> str:
    """Say which ranks hold which value.

    >>> by_rank({0: 8, 1: 7, 2: 8})
    '8 on ranks 0, 2; 7 on rank 1'
    """
    groups: dict[str, list[int]] = {}
    for rank, value in values.items():
        groups.setdefault(str(value), []).append(rank)
    parts = [f"{value} on {name_ranks(ranks)}" for value, ranks in groups.items()]
    return "; ".join(parts[:6]) + ("; ..." if len(parts) > 6 else "")


def odd_ones_out(values: Mapping[int, object]) -> list[int]:
    """Return the ranks that differ from the most common value, or all ranks if two values tie for most common.

    >>> odd_ones_out({0: "a", 1: "b", 2: "a"}), odd_ones_out({0: "a", 1: "b"}), odd_ones_out({0: "a", 1: "a"})
    ([1], [0, 1], [])
    """
    counts = Counter(values.values()).most_common(2)
    if len(counts) == 2 and counts[0][1] == counts[1][1]:
        return sorted(values)
    return sorted(rank for rank, value in values.items() if value != counts[0][0])


def record_key(sample: dict[str, Any]) -> Hashable:
    """What tells the record in an entry of ``samples`` from all others, or None if nothing does."""
    key = sample.get("index"), sample.get("id")
    return None if key == (None, None) else (*key, sample.get("loader"))


def module_of(name: str) -> str | None:
    """The module that holds the parameter or buffer of this name, or None for the model itself."""
    return name.rpartition(".")[0] or None
