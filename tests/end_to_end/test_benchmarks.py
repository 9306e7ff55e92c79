"""The benchmarks call the package's inner functions, so a change to those can break them."""

import pytest

from benchmarks import growth
from tests.support.ranks import ROOT, run_python


@pytest.mark.slow
def test_each_large_job_gives_a_figure():
    done = run_python("-m", "benchmarks.growth", cwd=ROOT, timeout=280)
    assert done.returncode == 0, done.stderr
    assert all(f"| {title} | " in done.stdout for title, _ in growth.JOBS.values())
