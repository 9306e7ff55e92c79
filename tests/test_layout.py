"""The order in which the folders may import each other, and the other rules of docs/architecture.md."""

import ast
import re

import pytest

import lightning_nanwatch
from lightning_nanwatch.checks.registry import CHECKS
from tests.support.ranks import ROOT

PACKAGE = ROOT / "lightning_nanwatch"
ORDER = [
    *("records", "compat", "utils", "comm", "batchnorm", "capture", "layers", "reporting", "replay", "doctor"),
    *("liveness", "job", "engine", "checks", "adapters", "callbacks", "parity", "attach", "demo", "cli"),
]


def imports(folder):
    for file in (PACKAGE / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                yield from ((file.name, f"{node.module}.{alias.name}") for alias in node.names)


def own_imports(folder):
    return [(file, name.split(".")[1:]) for file, name in imports(folder) if name.startswith("lightning_nanwatch.")]


def subfolders(path):
    return {file.parent.name for file in path.glob("*/__init__.py")}


def test_every_folder_has_its_place_and_every_check_is_turned_on():
    assert subfolders(PACKAGE) == set(ORDER)
    turned_on = {check.__module__.split(".")[2] for checks in CHECKS.values() for check in checks}
    assert subfolders(PACKAGE / "checks") == turned_on


@pytest.mark.parametrize("folder", ORDER)
def test_a_folder_imports_only_those_before_it(folder):
    public = {"__version__", *lightning_nanwatch.__all__} if folder in ("demo", "cli") else set()
    allowed = public | ({"demo", "compat"} if folder == "demo" else set(ORDER[: ORDER.index(folder) + 1]))
    assert [(file, name) for file, name in own_imports(folder) if name[0] not in allowed] == []


@pytest.mark.parametrize("check", sorted(subfolders(PACKAGE / "checks")))
def test_checks_do_not_import_one_another(check):
    assert [each for each in own_imports(f"checks/{check}") if each[1][0] == "checks" and each[1][1] != check] == []


@pytest.mark.parametrize("folder", [*ORDER[: ORDER.index("adapters")], "adapters/pytorch"])
def test_folders_before_the_adapter_know_nothing_of_lightning(folder):
    assert [each for each in imports(folder) if re.match(r"(pytorch_)?lightning(_fabric)?\b", each[1])] == []


def test_no_folder_holds_more_than_20_files():
    assert [each.parent for each in PACKAGE.rglob("__init__.py") if len(list(each.parent.glob("*.py"))) > 20] == []


def test_only_the_command_and_the_demo_print():
    files = [file for folder in ORDER[: ORDER.index("demo")] for file in (PACKAGE / folder).rglob("*.py")]
    assert [file for file in files if re.search(r"^ *print\(", file.read_text(), re.MULTILINE)] == []


def test_no_check_reports_talks_to_the_store_or_ends_a_process():
    pattern = (
        r"\.channel\b|\.store\b|\bshutdown\b|end_process|responder\.(report|tell|abort|first_finding|explain_exit)"
    )
    assert [file for file in (PACKAGE / "checks").rglob("*.py") if re.search(pattern, file.read_text())] == []
