"""The command that is run on a machine with a GPU."""

import pytest
import torch

from benchmarks import gpu_check
from tests.support.ranks import ROOT, run_python


@pytest.mark.slow
def test_a_rehearsal_writes_one_report(tmp_path):
    options = ["--rehearse", "--only", "Doctor", "--report", tmp_path / "report.md"]
    assert run_python("-m", "benchmarks.gpu_check", *options, cwd=ROOT).returncode == 0
    report = (tmp_path / "report.md").read_text()
    assert all(text in report for text in ("as a rehearsal", "| Doctor | passed |", "nothing was found"))


def test_the_limits_fit_in_ten_minutes_and_a_part_that_overruns_is_ended():
    assert sum(limit for limit, _ in gpu_check.parts(False).values()) < 600
    assert gpu_check.run(["timeit", "-n1", "import time; time.sleep(60)"], 0.5)[0] == "not finished after 0.5 s"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["gpu_check"])
    with pytest.raises(SystemExit):
        gpu_check.main()
    assert "finds no GPU" in capsys.readouterr().err
