"""``nanwatch report``: a run's incidents as text, as JSON or as one HTML page. Only the page may import torch."""

import argparse
import json
import os
import sys
from pathlib import Path

from lightning_nanwatch.cli.errors import UsageError
from lightning_nanwatch.reporting.failed_records import failed_records
from lightning_nanwatch.reporting.message import columns, plain
from lightning_nanwatch.reporting.saved_runs import SavedRun, find_runs, text_of
from lightning_nanwatch.utils.files import replacing


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="nanwatch report", description="Show the incidents of a run, finished or not.", allow_abbrev=False
    )
    parser.add_argument(
        "logdir",
        metavar="LOGDIR",
        type=Path,
        help="a run's log folder, its nanwatch/ folder, its incidents.jsonl, or a folder above several runs",
    )
    parser.add_argument("--json", action="store_true", help="print the incidents as one JSON array")
    parser.add_argument(
        "--samples",
        action="store_true",
        help="print only the records that failed, once each, as JSON Lines, or with --json as one array",
    )
    parser.add_argument(
        "--html",
        nargs="?",
        const="",
        metavar="FILE",
        help="write one self-contained page (default: report.html in the run's nanwatch/ folder)",
    )
    options = parser.parse_args(arguments)
    try:
        runs = find_runs(options.logdir)
    except OSError as error:
        raise UsageError(plain(str(error))) from error

    try:
        records = failed_records(incident for saved in runs for incident in saved.incidents)
        if options.samples:
            for value in [records] if options.json else records:
                print(json.dumps(value))
        elif options.json:
            _print_json(runs)
        if options.html is not None:
            file = Path(options.html) if options.html else _default_page(options.logdir, runs)
            _write_page(runs, file)
            print(plain(f"Wrote {file}"), file=sys.stderr if options.json or options.samples else sys.stdout)
        elif not (options.json or options.samples):
            _print_text(runs, options.logdir)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has closed the pipe, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    for saved in runs:
        for problem in saved.problems:
            print(plain(f"nanwatch report: {problem}"), file=sys.stderr)
    return 0


def _print_json(runs: list[SavedRun]) -> None:
    lenient = json.dumps([incident.to_dict() for saved in runs for incident in saved.incidents])
    print(json.dumps(json.loads(lenient, parse_constant=lambda _: None), indent=2, allow_nan=False))


def _print_text(runs: list[SavedRun], logdir: Path) -> None:
    has_incidents = any(saved.incidents for saved in runs)
    blocks = []
    for saved in runs:
        if len(runs) > 1 and (has_incidents or saved.status is not None):
            blocks.append(plain(f"== {saved.folder}{'' if saved.incidents else ': no incidents'} =="))
        if saved.status is not None:
            blocks.append(saved.status.text())
        blocks += [text_of(incident) for incident in saved.incidents]
    if not has_incidents:
        readable = "readable " if any(saved.problems for saved in runs) else ""
        blocks.append(plain(f"No {readable}incidents in {logdir}."))
    if records := failed_records(incident for saved in runs for incident in saved.incidents):
        rows = [[each["stage"], each["index"], repr(each["id"]), each["count"], each["candidate"]] for each in records]
        table = columns([["stage", "dataset index", "id", "failures", "only a candidate"], *rows])
        blocks.append(plain(f"Records that failed (--samples prints them for a script):\n{table}"))
    encoding = sys.stdout.encoding or "utf-8"
    print("\n\n".join(blocks).encode(encoding, "backslashreplace").decode(encoding))


def _default_page(logdir: Path, runs: list[SavedRun]) -> Path:
    if len(runs) == 1 and runs[0].log is not None:
        return runs[0].log.with_name("report.html")
    if len(runs) == 1 and runs[0].curves_began and runs[0].status is not None:
        return runs[0].status.folder / "report.html"
    folder = runs[0].folder if len(runs) == 1 else logdir
    return folder / "nanwatch" / "report.html"


def _write_page(runs: list[SavedRun], file: Path) -> None:
    from lightning_nanwatch.reporting.page import render_page

    if file.is_dir():
        raise UsageError(f"--html takes a file name, and {file} is a folder.")
    if any(saved.log is not None and saved.log.resolve() == file.resolve() for saved in runs):
        raise UsageError(f"--html would overwrite the incident log {file}. Name another file.")
    page = render_page(runs)
    try:
        with replacing(file) as scratch:
            scratch.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UsageError(f"cannot write {file} ({error.strerror}). Name another place with --html FILE.") from error
