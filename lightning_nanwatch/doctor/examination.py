"""Runs all tests of a machine. Only child processes open devices, and they do so under time limits."""

import os
import socket
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from lightning_nanwatch.comm.launcher import Outcome
from lightning_nanwatch.comm.process_set import ProcessSet, SetupError
from lightning_nanwatch.doctor import facts, jobs
from lightning_nanwatch.doctor.link_survey import LinkSurvey
from lightning_nanwatch.doctor.results import HardwareFault, ProbeResult
from lightning_nanwatch.doctor.verdicts import judge_devices

SCHEMA = 1
LIMITS = {"cpu": 10.0, "cuda": 60.0}  # The seconds that one probe may take.


def assign_devices(
    processes: ProcessSet, accelerator: str, devices: int | None, limit: float | None
) -> dict[int, jobs.RankDevice]:
    present = 0
    if accelerator != "cpu":
        counted = processes.launcher.run({0: jobs.count_gpus}, limit or LIMITS["cuda"])[0]
        # If the driver cannot count its GPUs, test it anyway, so that its failure becomes a finding.
        present = counted.results[0] if counted.results else devices or 1
    cuda = any(processes.gather(present)) if accelerator == "auto" else accelerator == "cuda"
    host = socket.gethostname()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if processes.under_torchrun:
        node = f"{host}/{os.environ.get('GROUP_RANK', '')}"
        size = processes.size
        sees_only_its_card = cuda and present == 1 and visible  # Some schedulers arrange that.
        places = {processes.index: 0 if sees_only_its_card else int(os.environ["LOCAL_RANK"])}
    else:
        node = host
        size = devices or (max(present, 1) if cuda else 2)
        places = {rank: rank for rank in range(size)}
    needed = max(places.values()) + 1
    problem = ""
    if cuda and needed > present:
        problem = f"{needed} GPU{'s are' if needed > 1 else ' is'} needed on {host}, which has {present or 'none'}."
        problem += "" if present else " To test CPU ranks, pass --accelerator cpu."
    elif processes.under_torchrun and devices not in (None, int(os.environ.get("LOCAL_WORLD_SIZE", devices or 0))):
        problem = f"--devices {devices} is not the launcher's number of processes on {host}. Leave it out."
    if problems := [each for each in processes.gather(problem) if each]:
        raise SetupError(problems[0])
    own = {
        r: jobs.RankDevice(r, size, i, node, host, f"cuda:{i}" if cuda else "cpu", visible) for r, i in places.items()
    }
    assigned = processes.merge(own)
    if cuda and len({(place.node, place.visible, place.device) for place in assigned.values()}) < len(assigned):
        raise SetupError("several processes were given the same GPU. Start one for each.")
    return assigned


def examine(
    processes: ProcessSet,
    assigned: dict[int, jobs.RankDevice],
    soak: float,
    limit: float | None,
    progress: Callable[[str], None],
) -> dict[str, Any]:
    """Run the tests and return the report, which is the same on every process and can be written as JSON."""
    start = time.monotonic()
    accelerator = assigned[0].device.partition(":")[0]
    limit = limit or LIMITS[accelerator]
    share = soak / min(len(assigned), 2)

    progress(f"testing {len(assigned)} {accelerator} device{'s' * (len(assigned) > 1)}")
    known = processes.run({rank: partial(jobs.read_facts, place) for rank, place in assigned.items()}, limit)
    trials = {rank: partial(jobs.try_device, place, share) for rank, place in assigned.items()}
    tried = processes.run(trials, limit, lag=share)
    findings = judge_devices({rank: each.results for rank, each in tried.items()}) + _incomplete_tests(tried)
    # A device that cannot hold values or finish a probe would make each of its links look bad.
    unfit = {each.ranks[0] for each in findings if each.symptom not in ("wrong", "flaky") or each.probe == "memory"}

    survey = LinkSurvey(processes, {rank: place for rank, place in assigned.items() if rank not in unfit}, limit)
    copies = []
    collectives = []
    cured = None
    if linked := len(survey.members) > 1:
        progress("testing copies between pairs")
        copies = survey.copies()
        progress("testing collectives")
        if collectives := survey.collectives(share):
            progress("a collective failed; looking closer")
            collectives = survey.narrow(collectives)
            was_on = processes.gather(os.environ.get("NCCL_P2P_DISABLE") != "1")
            if accelerator == "cuda" and any(was_on):
                progress("testing collectives with NCCL_P2P_DISABLE=1")
                cured = not survey.collectives(share, peer_to_peer=False)

    first_of_node = {place.node: place for place in reversed(assigned.values())}
    nodes = [_result(known[s.rank], 0) | {"host": s.host} for s in sorted(first_of_node.values(), key=lambda s: s.rank)]
    return {
        "schema": SCHEMA,
        "ok": not (findings or copies or collectives),
        "accelerator": accelerator,
        "seconds": round(time.monotonic() - start, 1),
        "findings": [asdict(each) for each in findings + copies + collectives],
        "devices": [
            _device_row(place, _result(known[r], 1), tried[r].results, findings) for r, place in assigned.items()
        ],
        "links": {
            "copies": _link_rows(survey.copied, copies),
            "collectives": {"ranks": survey.members if linked else [], "failed": _link_rows([], collectives)},
            "collectives_passed": not collectives if linked else None,
            "cured_without_peer_to_peer": cured,
        },
        "nodes": nodes,
        "differences": facts.differences(nodes),
    }


def _result(outcome: Outcome, index: int) -> facts.Facts:
    return outcome.results[index] if index < len(outcome.results) else {}


def _incomplete_tests(tried: dict[int, Outcome]) -> list[HardwareFault]:
    findings = []
    for rank, each in sorted(tried.items()):
        if each.failure:
            evidence = f"{each.step}: {each.detail}"
            findings.append(HardwareFault("device_fault", each.failure, [rank], each.step, evidence))
        elif not any(reading.runs for reading in each.results if reading.probe != "memory"):
            last = each.results[-1]
            findings.append(HardwareFault("device_fault", "error", [rank], last.probe, f"no op could run: {last.note}"))
    return findings


def _device_row(
    place: jobs.RankDevice, card: facts.Facts, readings: list[ProbeResult], found: list[HardwareFault]
) -> dict[str, Any]:
    return {
        "rank": place.rank,
        "host": place.host,
        "device": place.device,
        "result": next((each.symptom for each in found if each.ranks == [place.rank]), "passed"),
        "runs": sum(each.runs for each in readings),
        "skipped": {each.probe: each.note for each in readings if not each.runs},
        "facts": card,
    }


def _link_rows(tested: list[tuple[int, int]], findings: list[HardwareFault]) -> list[dict[str, Any]]:
    results = dict.fromkeys(tested, "passed") | {pair: each.symptom for each in findings for pair in each.pairs}
    return [{"from": a, "to": b, "result": result} for (a, b), result in sorted(results.items())]
