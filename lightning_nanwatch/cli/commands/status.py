"""``nanwatch status``: whether a run is going, how it ended, and where each rank is. It imports no torch."""

import argparse
import json
import sys
from pathlib import Path

from lightning_nanwatch.cli.errors import UsageError
from lightning_nanwatch.reporting.message import plain
from lightning_nanwatch.reporting.run_status import find_records, read_status


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="nanwatch status", description="Show where a run's ranks are, or how it ended.", allow_abbrev=False
    )
    parser.add_argument(
        "folder", metavar="FOLDER", type=Path, help="any folder above a run; of several runs, the latest is shown"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args(arguments)
    if not options.folder.exists():
        raise UsageError(plain(f"there is no folder {options.folder}."))
    records = find_records(options.folder)
    if not records:
        hint = "A run writes one once its ranks have met, if it has a logger or a `dirpath`."
        raise UsageError(plain(f"there is no record of a run under {options.folder}. {hint}"))
    try:
        status = read_status(records[-1])
    except (OSError, ValueError) as error:
        raise UsageError(plain(f"{records[-1]} cannot be read ({error}).")) from error

    if options.json:
        print(json.dumps(status.to_dict(), indent=2))
        return 0
    title = f"{status.folder}" + (f", the latest of {len(records)} runs" if records[1:] else "")
    encoding = sys.stdout.encoding or "utf-8"
    print(f"{plain(title)}\n{status.text()}".encode(encoding, "backslashreplace").decode(encoding))
    return 0
