"""The records that made a run's steps fail, once each."""

from collections.abc import Hashable, Iterable
from typing import Any

from lightning_nanwatch.records.incident import Incident, record_key


def failed_records(incidents: Iterable[Incident]) -> list[dict[str, Any]]:
    """One entry for each record that has a dataset index or an id, in the order in which they first failed."""
    records: dict[Hashable, dict[str, Any]] = {}
    for incident in incidents:
        for sample in incident.samples if isinstance(incident.samples, list) else ():
            if isinstance(sample, dict) and record_key(sample) is not None:
                stage = "train" if incident.stage == "setup" else incident.stage
                new = {
                    "stage": stage,
                    "index": sample.get("index"),
                    "source_index": _source_index(incident, sample),
                    "id": sample.get("id"),
                    "candidate": True,
                    "loader": sample.get("loader"),
                    "kind": incident.kind,
                    "cause": incident.cause,
                    "first_step": incident.step,
                    "count": 0,
                }
                record = records.setdefault(repr((stage, record_key(sample))), new)
                record["candidate"] &= bool(sample.get("candidate"))
                record["count"] += incident.count
    return list(records.values())


def _source_index(incident: Incident, sample: dict[str, Any]) -> int | None:
    """The index under any ``Subset``. It is None if a stored log has the ``Subset`` only in its message."""
    return sample.get("source_index", None if "under the Subset" in str(incident.details) else sample.get("index"))
