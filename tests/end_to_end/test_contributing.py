"""The worked examples of CONTRIBUTING.md, followed step by step in a copy of the repository."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support.ranks import ROOT


@pytest.mark.slow
def test_the_check_and_the_loop_pass_their_own_tests_and_the_layout_rules(tmp_path):
    for folder in ("lightning_nanwatch", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("fixtures"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for path, code in re.findall(
        r"^```python\n# (\S+)\n(.*?)^```", (ROOT / "CONTRIBUTING.md").read_text(), re.M | re.S
    ):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).with_name("__init__.py").touch()
        (tmp_path / path).write_text(code)
    for file, before, line in [
        ("records/incident.py", '    "shared_rng"', '    "input_scale": "warning",'),
        ("checks/registry.py", '    "exception"', '    "input_scale": [InputScale],'),
        ("checks/registry.py", "#: The checks", "from lightning_nanwatch.checks.input_scale.check import InputScale"),
    ]:
        source = tmp_path / "lightning_nanwatch" / file
        source.write_text(source.read_text().replace(before, f"{line}\n{before}"))
    tests = ["tests/checks/input_scale", "tests/adapters/toy", "tests/test_layout.py"]
    command = [sys.executable, "-m", "pytest", "-q", *tests]

    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
