"""Each notebook runs from top to bottom in a real kernel, with real ranks, and prints what its text promises."""

import os
import re
import subprocess
import sys

import nbformat
import pytest

from tests.support.ranks import ROOT

NOTEBOOKS = ROOT / "notebooks"

# A process of its own keeps the client's threads and event loop out of the test process.
EXECUTE = """
import sys, nbclient, nbformat
notebook = nbformat.read(sys.argv[1], as_version=4)
nbclient.execute(notebook, timeout=90)
nbformat.write(notebook, sys.argv[2])
"""


@pytest.fixture
def execute(tmp_path):
    """Run a notebook, and return what it printed and how many pictures it drew."""

    def run(name):
        work, result = tmp_path / "work", tmp_path / "executed.ipynb"
        work.mkdir()
        # With Jupyter's folders empty, the kernel is this interpreter and not one that the user has registered.
        folders = dict.fromkeys(("TMPDIR", "IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR"), str(tmp_path))
        done = subprocess.run(
            [sys.executable, "-c", EXECUTE, NOTEBOOKS / f"{name}.ipynb", result],
            cwd=work,
            env={**os.environ, **folders},
            capture_output=True,
            text=True,
            timeout=180,
        )
        assert done.returncode == 0, done.stderr
        assert not list(work.iterdir()), "logs belong in a temporary folder"
        outputs = [each for cell in nbformat.read(result, as_version=4).cells for each in cell.get("outputs", [])]
        printed = "".join(each.get("text", "") for each in outputs)
        return printed, sum("image/png" in each.get("data", {}) for each in outputs)

    return run


def number_after(words, printed):
    return float(re.search(rf"{re.escape(words)} (\S+)", printed)[1])


@pytest.mark.slow
def test_notebooks_are_valid_and_stored_without_outputs():
    paths = sorted(NOTEBOOKS.glob("*.ipynb"))
    assert len(paths) == 3, "a new notebook needs a test that executes it"
    for path in paths:
        notebook = nbformat.read(path, as_version=4)
        nbformat.validate(notebook)
        for cell in notebook.cells:
            assert not cell.get("outputs") and cell.get("execution_count") is None, path.name
            assert "from lightning_nanwatch." not in cell.source, "notebooks use the public names"


@pytest.mark.slow
def test_the_quick_start_shows_the_bad_rank(execute):
    printed, pictures = execute("1_quick_start")
    assert number_after("rank_1 ends at a loss of", printed) > 5 * number_after("rank_0 ends at a loss of", printed)
    assert "warning: rank_outlier on ranks [1]" in printed
    assert pictures == 1


@pytest.mark.slow
def test_a_nan_leads_to_its_line_and_the_fix_holds(execute):
    printed, _ = execute("2_from_nan_to_fix")
    assert re.search(r"Stopped by \S*NanWatchError", printed)
    assert "origin: backward\ncause: computation\nmodule: distance\n" in printed
    assert re.search(r"source: \S+:3\n", printed)
    assert "return torch.sqrt((a - b).square().sum(dim=1))" in printed
    assert "dataset indices: [100]" in printed
    assert "Non-finite steps after the fix: 0" in printed
    assert printed.index("Reproduced: step") < printed.index("Fixed: step")


@pytest.mark.slow
def test_parity_names_both_causes_and_the_fixes_close_the_gap(execute):
    printed, _ = execute("3_two_devices_against_one")
    assert "cause: batchnorm, module: norm" in printed
    assert "cause: summed_loss, gradient ratio: 0.50" in printed
    assert number_after("before the fixes:", printed) > 1e-2
    assert number_after("after the fixes:", printed) < 1e-5
