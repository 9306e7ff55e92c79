"""What the pack adds to the start and the end of a run: ``python -m benchmarks.start_up``.

It times whole runs of three turns on two ranks, with the import of the pack, its start-up tests and its teardown.
"""

import compileall
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.models import SHAPES
from benchmarks.step_time import Run

REPEATS, TURNS = 3, 3


def seconds(variant: str, workload: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        run = Run(variant, workload, TURNS, 0, folder)
        for _ in range(TURNS - 1):
            run.take_turn()
        run.finish()
        return time.perf_counter() - began


def main() -> None:
    compileall.compile_dir(Path(__file__).parents[1] / "lightning_nanwatch", quiet=1)  # pip does so as it installs.
    seconds("bare", "mlp")  # The first run also starts the process that the ranks are forked from.
    print("\n| Workload | Seconds that NanWatch adds to a run |\n|---|---|")
    for workload in SHAPES:
        added = median(seconds("NanWatch", workload) - seconds("bare", workload) for _ in range(REPEATS))
        print(f"| {workload} | {added:.1f} |")


if __name__ == "__main__":
    main()
