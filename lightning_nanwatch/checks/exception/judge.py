"""Words the incident for an exception, from what each rank that raised one has found."""

import re
from dataclasses import dataclass, field

from lightning_nanwatch.checks.exception import traps
from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident, by_rank
from lightning_nanwatch.records.redaction import redact
from lightning_nanwatch.records.user_code import user_line
from lightning_nanwatch.replay.samples.ids import bounded
from lightning_nanwatch.replay.samples.names import Sample, with_samples
from lightning_nanwatch.replay.sites import Site, raised_at

_FRAME = re.compile(r'File "(.*)", line (\d+), in ')
_FROM_WORKER = "in DataLoader worker process"
_NOTHING = Evidence()


@dataclass(frozen=True)
class Raised:
    """One rank's exception. ``place`` is ``"forward"``, ``"backward"``, ``"loader"``, ``"hook"`` or ``"script"``."""

    error: str
    site: Site
    place: str
    batch_idx: int | None = None
    samples: list[Sample] = field(default_factory=list)
    cause: str = "unknown"
    evidence: Evidence = _NOTHING  # This is what the search for samples has found.
    bundle: str | None = None
    known: Evidence | None = None  # This explains an error of DDP's wrapper or reducer.
    likely: Evidence | None = None  # This may explain an error that rank 0 has not raised.

    @classmethod
    def of(cls, error: BaseException, place: str, batch_idx: int | None = None) -> "Raised":
        text = redact(str(error)).strip()
        site = raised_at(error)
        if place == "loader" and _FROM_WORKER in text:  # A loader passes on its worker's traceback as text.
            file, line = user_line((file, int(line)) for file, line in _FRAME.findall(text)[::-1]) or (None, 0)
            site = Site(None, file, line)
            text = text.splitlines()[-1].partition(": ")[2]
        first_line = next(iter(text.splitlines()), "").rstrip(".")
        if len(first_line) > 160:
            first_line = first_line.partition(". ")[0]
        summary = str(bounded(f"{type(error).__name__}: {first_line}".rstrip(": ")))
        likely = traps.unless_rank_0_raises(error, is_in_hook=place in ("hook", "script"))
        return cls(summary, site, place, batch_idx, known=traps.of_ddp(error, ()), likely=likely)


def exception(raised: dict[int, Raised], world_size: int) -> Incident:
    rank, first = min(raised.items(), key=lambda each: (not each[1].samples, each[0]))
    where = {"loader": "the loader", "backward": "the backward pass", "forward": "the step"}.get(first.place, "")
    origin = ", ".join(filter(None, [where, first.site.source]))
    others = {rank: each.error for rank, each in raised.items() if each.error != first.error}
    of_others = {
        "hook": "the other ranks did not raise it, and would have waited",
        "script": "the other ranks did not raise it",
    }
    incident = Incident(
        "exception",
        first.error,
        sorted(raised),
        batch_idx=first.batch_idx,
        origin={"loader": "input", "hook": None, "script": None}.get(first.place, first.place),
        cause=first.cause,
        source=first.site.source,
        bundle=first.bundle,
        action="raise",
        evidence=Evidence(
            found=of_others.get(first.place) if len(raised) < world_size else None,
            origin=f"{origin}\n    {first.site.code}".rstrip(),
            other_errors=by_rank(others),
        ),
    )
    incident = with_samples(incident, [sample for each in raised.values() for sample in each.samples], rank)
    likely = None if 0 in raised else first.likely
    explanation = first.known or likely or _NOTHING
    return incident.with_evidence(**vars(first.evidence)).with_evidence(**vars(explanation))
