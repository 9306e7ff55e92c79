"""The incident for a table that the exchange delivered with wrong values."""

from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident, name_ranks

LINK_REMEDY = "run `nanwatch doctor`; on CUDA try NCCL_P2P_DISABLE=1, and look at the IOMMU and PCIe ACS settings"


def damaged_table(seen: dict[int, list[int]], world_size: int) -> Incident:
    """Build the incident. ``seen`` maps each rank that received invalid rows to the numbers of those rows."""
    rows = sorted({row for each in seen.values() for row in each})
    return Incident(
        "link_fault",
        "An all-reduce delivered wrong values",
        sorted(seen) if len(seen) < world_size else rows,
        origin="reduction",
        cause="link",
        evidence=Evidence(
            found=f"on {name_ranks(sorted(seen))}, the rows of {name_ranks(rows)} failed their checksum or "
            "belonged to another step",
            state="this rank did not apply the step; earlier gradients crossed the same link",
            remedy=f"{LINK_REMEDY}. A collective that only some ranks make also causes this",
        ),
    )
