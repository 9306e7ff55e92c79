"""Decides from every rank's measurements which device or link is at fault."""

from lightning_nanwatch.doctor.results import BadTransfer, HardwareFault, ProbeResult
from lightning_nanwatch.records.damaged_table import LINK_REMEDY
from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident, listed, name_ranks


def judge_devices(readings: dict[int, list[ProbeResult]]) -> list[HardwareFault]:
    """Return at most one finding for each rank."""
    flawless = set()  # These are the probes that some rank got exactly right every time.
    for own in readings.values():
        flawless |= {each.probe for each in own if each.exact} - {each.probe for each in own if each.error}

    def is_bad(each: ProbeResult) -> bool:
        is_inexact = each.exact and each.error and each.probe in flawless

        return bool(each.failures or not each.steady or is_inexact)

    bad = {rank: [each for each in own if is_bad(each)] for rank, own in readings.items()}
    findings = []
    for rank, own in sorted(bad.items()):
        if not own:
            continue
        first = own[0]
        tried = {
            r: same for r, all_ in readings.items() if (same := [e for e in all_ if e.probe == first.probe and e.runs])
        }
        passed = sorted(r for r, same in tried.items() if not any(map(is_bad, same)))
        flaky = not first.steady or 0 < first.failures < first.runs
        evidence = [f"{first.probe}: {first.note}"]
        if flaky:
            evidence.append(f"{first.runs} runs on the same inputs did not agree with each other")
        if passed:
            evidence.append(f"{name_ranks(passed)} passed on the same inputs")
        elif len(tried) > 1:
            evidence.append("no rank passed it, which points at software that they share")
        if others := [name for name in dict.fromkeys(each.probe for each in own) if name != first.probe]:
            evidence.append(f"also failed: {listed(others, 3)}")
        symptom = "flaky" if flaky else "wrong"
        if first.raised:
            symptom = "error"
        findings.append(HardwareFault("device_fault", symptom, [rank], first.probe, "; ".join(evidence)))
    return findings


def judge_links(transfers: list[BadTransfer]) -> list[HardwareFault]:
    """Return at most one finding. It names the sender if one sent bad values to several ranks, else the receivers."""
    if not transfers:
        return []
    sources = {each.source for each in transfers if each.source is not None}
    receivers = {each.receiver for each in transfers}
    ranks = sources if len(sources) == 1 < len(receivers) else receivers
    pairs = sorted({(e.source, e.receiver) for e in transfers if e.source is not None and e.source != e.receiver})
    first = next((each for each in transfers if each.symptom in ("zeros", "scrambled")), transfers[0])
    route = f"on rank {first.receiver}"
    if first.source not in (None, first.receiver):
        route = f"from rank {first.source} to rank {first.receiver}"
    evidence = f"{first.probe} {route}: {first.note}"
    if len(pairs) > 1:
        evidence += f"; affected: {listed((f'{a} to {b}' for a, b in pairs), 6)}"
    if others := sorted({each.probe for each in transfers} - {first.probe}):
        evidence += f"; also failed: {listed(others)}"
    return [HardwareFault("link_fault", first.symptom, sorted(ranks), first.probe, evidence, pairs)]


def _could_not_run(kind: str, what: str, errors: dict[int, str]) -> Incident | None:
    """Report errors in a test as a warning, because they do not show that training will go wrong."""
    if not errors:
        return None
    evidence = Evidence(
        found="\n".join(f"rank {rank}, {error}" for rank, error in list(errors.items())[:3]),
        remedy="training goes on, since no wrong value was seen; `nanwatch doctor` tests the hardware in full",
    )
    return Incident(kind, f"A test of the {what} could not run", sorted(errors), "warning", evidence=evidence)


def device_incident(readings: dict[int, list[ProbeResult]]) -> Incident | None:
    """An error if a device gave wrong values, and a warning if a probe raised an exception."""
    completed = {rank: [each for each in own if not each.raised] for rank, own in readings.items()}
    if not (findings := judge_devices(completed)):
        errors = {rank: f"{e.probe}: {e.note}" for rank, own in readings.items() for e in own[::-1] if e.raised}
        return _could_not_run("device_fault", "device", errors)
    return Incident(
        "device_fault",
        "A device failed a test with known answers",
        [each.ranks[0] for each in findings],
        cause="device",
        action="raise",
        evidence=Evidence(
            found="\n".join(f"rank {each.ranks[0]}, {each.evidence}" for each in findings[:3]),
            reason="the test uses neither your model nor your data",
            state="no step was taken",
            remedy="run `nanwatch doctor` on that host, and train without that device",
        ),
    )


def link_incident(transfers: dict[int, list[BadTransfer]]) -> Incident | None:
    """An error if wrong values arrived, and a warning if a probe raised an exception."""
    everything = [each for own in transfers.values() for each in own]
    if not (findings := judge_links([each for each in everything if each.symptom != "error"])):
        return _could_not_run("link_fault", "links", {e.receiver: f"{e.probe}: {e.note}" for e in everything[::-1]})
    return Incident(
        "link_fault",
        "Known values did not cross a link intact",
        findings[0].ranks,
        cause="link",
        action="raise",
        evidence=Evidence(
            found=findings[0].evidence,
            reason="the test uses neither your model nor your data",
            state="no step was taken",
            remedy=LINK_REMEDY,
        ),
    )
