"""Incidents and their log."""

import pickle
from dataclasses import replace

import pytest

from lightning_nanwatch import Incident, NanWatchError, read_incidents
from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.reporting import incident_file
from lightning_nanwatch.reporting.message import render


def test_a_truncated_log_keeps_its_whole_lines_and_can_be_added_to(tmp_path):
    log, first, second = tmp_path / "incidents.jsonl", Incident("hang", step=1), Incident("nonfinite", step=2)
    log.write_text(first.to_json() + "\n" + second.to_json()[:30])
    incident_file.append(log, second)
    incident_file.amend(log, first, replace(first, count=5))
    with pytest.warns(UserWarning, match="line 2, is truncated"):
        assert read_incidents(tmp_path) == [replace(first, count=5), second]
    with pytest.raises(FileNotFoundError, match="no incident log"):
        read_incidents(tmp_path / "missing")


def test_the_error_survives_pickling_and_messages_hold_no_control_characters():
    incident = Incident("nonfinite", "NaN in \x1b[2Jx", severity="error", evidence=Evidence(origin="a\rb"))
    assert pickle.loads(pickle.dumps(NanWatchError(incident))).incident == incident
    assert render(incident).replace("\n", "").isprintable()
