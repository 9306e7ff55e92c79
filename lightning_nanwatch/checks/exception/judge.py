"""Words the incident for an exception, from what each rank that raised one has found."""

import re
from dataclasses import dataclass, field

from lightning_nanwatch.checks.exception.traps import likely_trap
from lightning_nanwatch.records.incident import Incident, by_rank
from lightning_nanwatch.records.redaction import redact
from lightning_nanwatch.records.user_code import user_line
from lightning_nanwatch.replay.samples.ids import bounded
from lightning_nanwatch.replay.samples.names import Sample, with_samples
from lightning_nanwatch.replay.sites import Site, raised_at

_FRAME = re.compile(r'File "(.*)", line (\d+), in ')
_FROM_WORKER = "in DataLoader worker process"


@dataclass(frozen=True)
class Raised:
    """One rank's exception. ``place`` is ``"forward"``, ``"backward"``, ``"loader"`` or ``"hook"``."""

    error: str
    site: Site
    place: str
    batch_idx: int | None = None
    samples: list[Sample] = field(default_factory=list)
    details: dict[str, str] = field(default_factory=dict)
    bundle: str | None = None
    known: dict[str, str] = field(default_factory=dict)  # These lines explain an error that is a known trap.

    @classmethod
    def of(cls, error: BaseException, place: str, batch_idx: int | None = None) -> "Raised":
        text, site = redact(str(error)).strip(), raised_at(error)
        if _FROM_WORKER in text:  # A loader passes on its worker's traceback as text.
            file, line = user_line((file, int(line)) for file, line in _FRAME.findall(text)[::-1]) or (None, 0)
            text, site = text.splitlines()[-1].partition(": ")[2], Site(None, file, line)
        first_line = next(iter(text.splitlines()), "").rstrip(".")
        first_line = first_line.partition(". ")[0] if len(first_line) > 160 else first_line
        return cls(str(bounded(f"{type(error).__name__}: {first_line}".rstrip(": "))), site, place, batch_idx)


def exception(raised: dict[int, Raised], world_size: int) -> Incident:
    rank, first = min(raised.items(), key=lambda each: (not each[1].samples, each[0]))
    where = {"loader": "the loader", "backward": "the backward pass", "forward": "the step"}.get(first.place, "")
    origin = ", ".join(filter(None, [where, first.site.source]))
    details = {"Origin": f"{origin}\n    {first.site.code}".rstrip()} if origin else {}
    if others := {r: each.error for r, each in raised.items() if each.error != first.error}:
        details["Also"] = by_rank(others)
    if first.place == "hook" and len(raised) < world_size:
        details["Found"] = "the other ranks did not raise it, and would have waited"
    samples = [sample for each in raised.values() for sample in each.samples]
    incident = Incident(
        "exception",
        first.error,
        sorted(raised),
        batch_idx=first.batch_idx,
        origin={"loader": "input", "hook": None}.get(first.place, first.place),
        cause="data" if first.details.get("Cause", "").startswith("data") else "unknown",
        source=first.site.source,
        bundle=first.bundle,
        action="raise",
        details=details,
    )
    known = first.known or (likely_trap(first.error) if 0 not in raised and first.place == "hook" else {})
    return with_samples(incident, samples, rank).with_details(**first.details | known)
