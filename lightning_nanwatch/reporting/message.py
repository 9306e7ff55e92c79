"""Formats an incident as plain text that fits on one screen."""

import math
import os
import re
import shlex
import socket
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from lightning_nanwatch.records.incident import KINDS, Incident, listed, name_ranks, utc_now

_OUTCOMES = {"skip": "Step skipped.", "rollback": "Rolled back."}
_STAGES = {"validate": "in validation ", "test": "in testing ", "predict": "in prediction "}
_UNWRAPPED = {"Replay", "Resume"}  # Users copy these lines.
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_WIDTH = 96


def plain(text: str) -> str:
    """Escape control characters, so that users' names and paths cannot move the cursor or recolour a terminal."""
    return _CONTROL.sub(lambda found: ascii(found.group())[1:-1], text)


def headline(incident: Incident) -> str:
    only_warns = incident.severity != "error" and incident.action == "warn"
    prefix = f"NanWatch {incident.severity}" if only_warns else "NanWatch"
    if incident.stage == "setup":
        when = "before the first step"
    elif incident.stage == "teardown":
        when = f"after the loop that ended at step {incident.step}"
    else:
        batch = "" if incident.batch_idx is None else f", batch {incident.batch_idx}"
        when = f"{_STAGES.get(incident.stage, '')}at step {incident.step} (epoch {incident.epoch}{batch})"
    stopped = "Training stopped." if incident.stage in ("setup", "train") else "Run stopped."
    outcome = stopped if incident.action == "raise" else _OUTCOMES.get(incident.action, "")
    return plain(f"{prefix}: {incident.summary} {when}. {outcome}".rstrip())


def outcome(incident: Incident) -> str:
    """The headline, without the pack's name."""
    return headline(incident).partition(": ")[2]


def where(incident: Incident) -> str:
    if len(incident.ranks) == incident.world_size > 1:
        return f"all {incident.world_size} ranks"
    places = listed(dict.fromkeys(f"{each['host']}, {each['device']}" for each in incident.devices), 3)
    return f"{name_ranks(incident.ranks)} of {incident.world_size}" + (f" ({places})" if places else "")


def _wrapped(line: str) -> list[str]:
    """Wrap a line. An indented line (the user's code) and a command in backticks are never broken."""
    if line[:1] == " ":
        return [line]
    glued = re.sub(r"`[^`]*`", lambda command: command.group().replace(" ", "\0"), line)
    parts = textwrap.wrap(glued, _WIDTH, break_long_words=False, break_on_hyphens=False)
    return [part.replace("\0", " ") for part in parts]


def render(incident: Incident) -> str:
    rows = {"Where": where(incident)} if incident.ranks else {}
    rows |= incident.details
    lines = [headline(incident), ""]
    for label, text in rows.items():
        body = plain(text).split("\n")
        if label not in _UNWRAPPED:
            body = [part for line in body for part in _wrapped(line)]
        lines += [f"  {label if index == 0 else '':<8} {line}" for index, line in enumerate(body)]
    return "\n".join(lines).rstrip()


def one_line(incident: Incident) -> str:
    facts = [name_ranks(incident.ranks)] if incident.ranks else []
    for each in incident.samples[:3]:
        facts += [f"dataset index {each['index']}"] if each["index"] is not None else []
        facts += [f"id {each['id']!r}"] if each.get("id") is not None else []
    facts += ["failed before"] if incident.evidence.failed_before else []
    return f"{headline(incident)} [{', '.join([*facts, incident.kind])}]"


def notes_in_brief(notes: Sequence[Incident], log: str | None) -> str:
    """One line for each note. It has the remedy too, unless there is a log that does."""

    def line(note: Incident) -> str:
        found = (note.evidence.found or "").partition(". ")[0][:200]
        return f"  {note.kind}: " + ". ".join(
            filter(None, [note.summary, found, None if log else note.evidence.remedy])
        )

    title = f"NanWatch notes (`nanwatch report {shlex.quote(log)}` gives the remedies):" if log else "NanWatch notes:"
    return plain("\n".join([title, *map(line, notes[:8]), *[f"  and {len(notes) - 8} more"] * (len(notes) > 8)]))


def columns(rows: Sequence[Sequence[object]]) -> str:
    """Align rows of cells as a table.

    >>> print(columns([("rank", "device"), (0, "cpu")]))
      rank  device
      0     cpu
    """
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = ("  ".join(f"{cell!s:<{width}}" for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(f"  {line}".rstrip() for line in lines)


def split_table(devices: list[str], sizes: list[int], batches: list[float], global_batch: int, accumulate: int) -> str:
    """Tabulate each rank's batches. Past eight ranks, list only the first, the last and up to six that differ."""
    rows = [
        (rank, device, size or "?", "?" if count == float("inf") else int(count))
        for rank, (device, size, count) in enumerate(zip(devices, sizes, batches, strict=True))
    ]
    shown = rows if len(rows) <= 8 else [rows[0], *[row for row in rows[1:-1] if row[2:] != rows[0][2:]][:6], rows[-1]]
    total = f"global batch {global_batch * accumulate or 'unknown'}"
    total += f" ({accumulate} micro-batches of {global_batch})" if accumulate > 1 and global_batch else ""
    title = f"NanWatch: {len(rows)} rank{'s' * (len(rows) > 1)}, {total}"
    return plain(f"{title}\n{columns([('rank', 'device', 'batch size', 'batches'), *shown])}")


def updates_line(batches: float, accumulate: int, alone: float | None) -> str:
    """Say how many updates an epoch has. ``alone`` is how many batches one device would have, if that is known.

    >>> updates_line(20, 1, 40)
    '  An epoch has 20 updates, against 40 on one device with the same batch size.'
    """
    count = math.ceil(batches / accumulate)
    other = f", against {math.ceil(alone / accumulate)} on one device with the same batch size" if alone else ""
    return f"  An epoch has {count} update{'s' * (count != 1)}{other}."


def completed_alone(incident: Incident, rank: int, world_size: int, device: str) -> Incident:
    """Fill in when and where it happened, and write the message, in a process that has no group of ranks."""
    own = {"rank": rank, "host": socket.gethostname(), "device": device, "pid": os.getpid()}
    incident = replace(incident.redacted(), severity=incident.severity or KINDS[incident.kind], time=utc_now())
    incident = replace(incident, stage="setup", step=0, epoch=0, world_size=world_size, devices=[own])
    return replace(incident, message=render(incident))
