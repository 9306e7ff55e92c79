"""The callbacks' options, and what importing the package costs."""

import subprocess
import sys

import pytest

from lightning_nanwatch import FiniteGuard, NanWatch
from tests.support.models import Net, batches, fit
from tests.support.ranks import launch


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"on_nonfinite": "stop"}, "'raise', 'skip'"),
        ({"silence": ["nan"]}, "The kinds are: nonfinite"),
        ({"silence": ["hang"], "fatal": ["hang"]}, "both"),
        ({"max_skip_share": 5}, "between"),
        ({"track": [1]}, "list of names"),
        ({"dirpath": "s3://bucket"}, "local folder"),
    ],
)
def test_bad_options_name_the_cause(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        NanWatch(**options)


def test_the_same_part_twice_is_refused(tmp_path):
    (only,) = launch(lambda rank: fit(tmp_path, Net(), batches(rank), [FiniteGuard(), FiniteGuard("skip")]), 1)
    assert "more than one" in only.error
    assert "FiniteGuard" in only.error


def test_importing_the_package_is_free():
    code = "import sys, lightning_nanwatch as n; n.read_incidents; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
