"""The doctor's report as plain text, fit to paste into a bug report."""

import textwrap
from typing import Any

from lightning_nanwatch.records.incident import listed, name_ranks
from lightning_nanwatch.reporting.message import columns, plain

Report = dict[str, Any]

_WIDEST_MATRIX = 16
_MOST_FINDINGS = 12


def next_steps(report: Report) -> list[str]:
    findings = report["findings"]
    cuda = report["accelerator"] == "cuda"
    steps = []
    if bad := sorted({rank for each in findings if each["kind"] == "device_fault" for rank in each["ranks"]}):
        if len(bad) == len(report["devices"]) > 1:
            steps.append("Every device failed, so suspect what they share: try another torch build or driver.")
        elif cuda:
            steps.append(f"Train without the card of {name_ranks(bad)}: leave it out of CUDA_VISIBLE_DEVICES.")
        else:
            steps.append(f"Train without the host of {name_ranks(bad)}, and test its memory and processor.")
        if cuda:
            steps.append(
                "Look for Xid lines in `dmesg`. Swap cards between slots to see if the fault follows the card."
            )
    if any(each["kind"] == "link_fault" for each in findings):
        cured = report["links"]["cured_without_peer_to_peer"]
        if cured:
            steps.append("The collectives passed with NCCL_P2P_DISABLE=1. Set it to train, at some cost in speed.")
        elif cured is not None:
            steps.append("NCCL_P2P_DISABLE=1 did not cure the collectives. Run again with NCCL_DEBUG=INFO.")
        steps.append(
            "Look at the IOMMU and PCIe ACS settings, which can break peer-to-peer, and at `nvidia-smi topo -m`."
            if cuda
            else "Look at the network between those ranks, its firewall, and GLOO_SOCKET_IFNAME."
        )
    if any(each["symptom"] == "hang" for each in findings):
        steps.append("If the machine is busy, run again with a longer --timeout to tell slow from stuck.")
    if worn := [each["rank"] for each in report["devices"] if each["facts"].get("ecc_uncorrected")]:
        steps.append(f"Uncorrected ECC errors are on record for {name_ranks(worn)}. Have the memory examined.")
    if report["differences"]:
        steps.append(f"The nodes differ in {listed(report['differences'])}. Check that this is intended.")
    if not findings:
        steps.append("This does not rule out a fault that is rare, or needs heat or load. Try --soak 600.")
    return steps


def render(report: Report) -> str:
    findings = report["findings"]
    devices = report["devices"]
    verdict = f"{len(findings)} finding{'s' * (len(findings) > 1)}" if findings else "nothing was found"
    scope = f"{len(devices)} {report['accelerator']} device{'s' * (len(devices) > 1)}"
    sections = {
        "Findings": _bullets([_finding(each, devices) for each in findings[:_MOST_FINDINGS]]),
        "Devices": _devices(devices),
        "Links": _links(report["links"], len(devices)),
        "Facts": _facts(report["nodes"], report["differences"]),
        "Next": _bullets(report["next_steps"]),
    }
    if len(findings) > _MOST_FINDINGS:
        sections["Findings"] += "\n  --json lists the rest."
    head = f"nanwatch doctor: {verdict} on {scope}, in {report['seconds']:g} s."
    return plain("\n\n".join([head, *(f"{title}\n{body}" for title, body in sections.items() if body)]))


def _bullets(lines: list[str]) -> str:
    return "\n".join(
        textwrap.fill(line, 110, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False)
        for line in lines
    )


def _finding(finding: Report, devices: list[Report]) -> str:
    places = listed(dict.fromkeys(f"{devices[r]['host']}, {devices[r]['device']}" for r in finding["ranks"]), 3)
    return f"{finding['kind']} ({finding['symptom']}), {name_ranks(finding['ranks'])} ({places}): {finding['evidence']}"


def _devices(devices: list[Report]) -> str:
    own = ["rank", "host", "device", "result", "runs"]
    facts = list(dict.fromkeys(name for each in devices for name in each["facts"]))
    rows = [[*(each[name] for name in own), *(each["facts"].get(name, "?") for name in facts)] for each in devices]
    skips = [
        f"  rank {each['rank']} could not run: {listed(each['skipped'], 6)}" for each in devices if each["skipped"]
    ]
    return "\n".join([columns([[*own, *facts], *rows]), *skips])


def _links(links: Report, count: int) -> str:
    members = links["collectives"]["ranks"]
    passed = links["collectives_passed"]
    if not members:
        return "  not tested: that takes two working devices"
    summary = f"  collectives among {name_ranks(members)}: {'passed' if passed else 'failed'}"
    if count > _WIDEST_MATRIX:
        good = sum(each["result"] == "passed" for each in links["copies"])
        return f"{summary}\n  copies: {good} of {len(links['copies'])} passed"
    copies, failed = (
        {(each["from"], each["to"]): each["result"] for each in rows}
        for rows in (links["copies"], links["collectives"]["failed"])
    )

    def cell(a: int, b: int) -> str:
        outcome = "passed" if passed else "?"
        together = outcome if a in members and b in members else "-"
        return "." if a == b else f"{copies.get((a, b), '-')}/{failed.get((a, b), together)}"

    rows = [[f"from {a}", *(cell(a, b) for b in range(count))] for a in range(count)]
    key = "  each cell is copy/collectives; - is not tested, ? is not traced to this pair"
    return "\n".join([columns([["", *(f"to {b}" for b in range(count))], *rows]), key, summary])


def _facts(nodes: list[Report], differences: Report) -> str:
    rows = []
    for name in dict.fromkeys(name for node in nodes for name in node):
        values = [str(node.get(name, "not set")) for node in nodes]
        if name in differences:
            values = [f"{value} on node {index}" for index, value in enumerate(values)]
        rows.append((name, listed(dict.fromkeys(values), 16)))
    return columns(rows)
