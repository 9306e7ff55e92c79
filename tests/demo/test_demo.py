"""``nanwatch demo``, run as a user runs it."""

import re
import shlex
import subprocess
import sys

import pytest
from torch.utils.data import DistributedSampler

from lightning_nanwatch import read_incidents
from lightning_nanwatch.cli import main
from lightning_nanwatch.demo import CONFIGS
from tests.support.ranks import ROOT


def holder(index, epoch):
    """The rank to which Lightning's sampler deals a sample of the demo's training set."""
    sampler = DistributedSampler(range(1437), num_replicas=2, rank=1, seed=0)
    sampler.set_epoch(epoch)
    return int(index in list(sampler))


@pytest.mark.slow
def test_demo_names_the_rank_skips_and_learns(tmp_path):
    command = [sys.executable, "-m", "lightning_nanwatch", "demo"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert "Warning:" not in result.stderr
    assert "GPU available" not in result.stderr
    (accuracy,) = re.findall(r"Final validation accuracy: ([\d.]+)%", result.stdout)
    assert float(accuracy) > 95
    folder = tmp_path / shlex.split(re.search(r"tensorboard --logdir .*", result.stdout)[0])[-1]
    assert (folder / "rank_1").is_dir()
    incidents = read_incidents(folder / "nanwatch/incidents.jsonl")
    found = [(each.kind, each.origin, each.action, list(each.ranks)) for each in incidents]
    assert found == [("nonfinite", "input", "skip", [holder(1000, epoch)]) for epoch in range(3)]
    assert "dataset index 1000" in result.stderr


def test_demo_names_the_missing_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    assert main(["demo"]) == 2
    assert 'pip install ".[demo]"' in capsys.readouterr().err


def test_the_packaged_configs_are_the_top_level_ones():
    assert CONFIGS.samefile(ROOT / "configs")
