"""Everything that needs a GPU, in under 10 minutes and with no network: ``python -m benchmarks.gpu_check``.

With one GPU, one rank uses NCCL and two ranks share the card over gloo. With more, two ranks use NCCL between them.
``--rehearse`` runs the same parts with no GPU: the tests on the stand-in, and the doctor and the benchmark on the CPU.
"""

import argparse
import platform
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import lightning
import psutil
import torch

ROOT = Path(__file__).parents[1]


def parts(rehearse: bool) -> dict[str, tuple[int, list[str]]]:
    """Each part's time limit in seconds, and its arguments for ``python -m``. The limits add up to 580."""
    marked, on_device = (["-m", "not gpu"], "standin") if rehearse else (["-m", "gpu"], "not standin")
    tests = ["pytest", "-q", "--tb=short", "-W", "ignore", "-p", "no:cacheprovider", "tests", *marked, "-k"]
    steps = ["--steps", "10", "--models", "mlp"] if rehearse else ["--steps", "40"]
    return {
        "Tests": (310, [*tests, f"{on_device} and not test_scenarios"]),
        "Scenarios": (90, [*tests, f"{on_device} and test_scenarios"]),
        "Doctor": (60, ["lightning_nanwatch", "doctor", "--accelerator", "cpu" if rehearse else "cuda"]),
        "Idle time": (30, ["benchmarks.idle_time"]),
        "Benchmark": (90, ["benchmarks.step_time", "--variants", "bare again", "NanWatch", "--rounds", "1", *steps]),
    }


def run(arguments: list[str], limit: float) -> tuple[str, str]:
    """Return the result in a few words, and the output. No process is left behind."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = psutil.Popen([sys.executable, "-m", *arguments], cwd=ROOT, stdout=output, stderr=subprocess.STDOUT)
        try:
            result = "failed" if process.wait(limit) else "passed"
        except psutil.TimeoutExpired:
            result = f"not finished after {limit} s"
            for each in [*process.children(recursive=True), process]:
                with suppress(psutil.Error):
                    each.kill()
        output.seek(0)
        return result, output.read()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="use the stand-in and the CPU")
    parser.add_argument("--only", nargs="+", choices=list(parts(False)), help="run only these parts")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.md"), help="where to write the report")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error(f"torch {torch.__version__} finds no GPU. To try the parts without one, pass --rehearse.")
    cards = (
        "no GPU, as a rehearsal"
        if options.rehearse
        else f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    )
    versions = f"Python {platform.python_version()}, torch {torch.__version__}, Lightning {lightning.__version__}"
    table, outputs, results = ["| Part | Result | Seconds |", "|---|---|---|"], [], []
    for name, (limit, arguments) in parts(options.rehearse).items():
        if name in (options.only or [name]):
            start = time.monotonic()
            result, output = run(arguments, limit)
            results.append(result)
            table.append(f"| {name} | {result} | {time.monotonic() - start:.0f} |")
            print(table[-1], flush=True)
            outputs += [f"\n## {name}\n", *(f"    {line}" for line in output.splitlines()[-300:])]
            report = ["# GPU check", f"\nThis ran on {cards}, with {versions}.\n", *table, *outputs, ""]
            options.report.write_text("\n".join(report), encoding="utf-8")
    print(f"Wrote {options.report}")
    return int(set(results) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
