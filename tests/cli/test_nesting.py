"""Deeply nested YAML or JSON gets a quick, clear refusal."""

import time

import pytest

from lightning_nanwatch import read_incidents
from lightning_nanwatch.callbacks.environment import from_environment
from lightning_nanwatch.cli import main
from tests.support.ranks import ROOT, launch

DEEP = {
    "brackets": "track: " + "[" * 100_000 + "]" * 100_000,
    "json": '{"a":' * 5000 + "1" + "}" * 5000,
    "indented": "".join(f"{' ' * level}a:\n" for level in range(600)),
    "aliases": "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
    "itself": "track: &a [*a]",
}


@pytest.mark.parametrize("kind", DEEP)
def test_a_file_of_options(tmp_path, kind):
    (file := tmp_path / "deep.yaml").write_text(DEEP[kind])

    def job(_):
        began = time.monotonic()
        with pytest.raises(ValueError, match="nested"):
            from_environment(str(file))
        return main(["fit", "--config", str(file)]), time.monotonic() - began < 5

    (ended,) = launch(job, 1)
    assert ended.value == (2, True) and "deep.yaml: it is nested" in ended.output, ended.error


def test_an_argument():
    (ended,) = launch(lambda _: main(["fit", "--nanwatch.track=" + "[" * 50_000]), 1)
    assert ended.value == 2 and "nested more than" in ended.output and len(ended.output) < 300


@pytest.mark.parametrize("levels", [400, 100_000])
def test_a_line_of_an_incident_log_costs_only_that_line(tmp_path, levels):
    deep = '{"schema": 1, "kind": "hang", "samples": ' + "[" * levels + "]" * levels + "}\n"
    (tmp_path / "incidents.jsonl").write_text(deep + (ROOT / "tests/fixtures/format_1/incidents.jsonl").read_text())
    with pytest.warns(UserWarning, match="line 1, is nested too deeply"):
        assert len(read_incidents(tmp_path)) == 1
    assert main(["report", str(tmp_path), "--json"]) == 0
