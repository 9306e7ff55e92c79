"""Messages go through ``logging``, and appear once."""

import logging
import sys

import pytest

from tests.support.models import Net, fit, spoiled
from tests.support.ranks import launch


def to_file(name):
    return lambda path: logging.getLogger(name).addHandler(logging.FileHandler(path))


@pytest.mark.parametrize(
    ("configure", "on_console", "in_file"),
    [
        (lambda path: None, 1, 0),
        (lambda path: logging.basicConfig(force=True), 1, 0),
        (lambda path: logging.basicConfig(stream=sys.stdout, level=logging.CRITICAL, force=True), 1, 0),
        (to_file(None), 1, 1),
        (to_file("lightning_nanwatch"), 0, 1),
        (lambda path: logging.getLogger("lightning_nanwatch").setLevel(logging.CRITICAL), 0, 0),
    ],
)
def test_an_incident_is_shown_once_wherever_it_is_routed(tmp_path, configure, on_console, in_file):
    (path := tmp_path / "messages").touch()

    def job(rank):
        configure(path)
        fit(tmp_path, Net(), spoiled(rank, 0))

    (ended,) = launch(job, world=1)
    counts = [text.count("NanWatch: NaN loss at step 3") for text in (ended.output, path.read_text())]
    assert counts == [on_console, in_file]


def test_levels_follow_severity(tmp_path, caplog):
    fit(tmp_path, Net(), spoiled(0, 0))
    ours = [(each.levelname, each.getMessage().strip()) for each in caplog.records if each.name == "lightning_nanwatch"]
    assert [level for level, text in ours if text.startswith("NanWatch: 1 rank")] == ["INFO"]
    assert [level for level, text in ours if text.startswith("NanWatch: NaN loss")] == ["ERROR"]
