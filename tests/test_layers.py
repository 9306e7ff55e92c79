"""The import rules of docs/architecture.md."""

import ast
import re
from pathlib import Path

import pytest

import lightning_nanwatch

PACKAGE = Path(lightning_nanwatch.__file__).parent
BELOW = {"records", "checks", "reporting", "runtime", "diagnosis", "hardware"}
MAY_IMPORT = {
    "records": set(),
    "checks": {"records"},
    "reporting": {"records"},
    "runtime": {"records"},
    "diagnosis": {"records", "checks", "runtime"},
    "hardware": {"records", "checks", "runtime"},
    "policy": BELOW,
    "callbacks": BELOW | {"policy"},
    "demo": set(lightning_nanwatch.__all__),
    "cli": BELOW | {"policy", "callbacks", "demo", "__version__", *lightning_nanwatch.__all__},
}


def imports(layer):
    for file in (PACKAGE / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                yield from ((file.name, f"{node.module}.{alias.name}") for alias in node.names)


def test_every_folder_is_a_known_layer():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == MAY_IMPORT.keys()


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_what_it_may(layer):
    ours = [(file, name) for file, name in imports(layer) if name.startswith("lightning_nanwatch.")]
    assert [(file, name) for file, name in ours if name.split(".")[1] not in MAY_IMPORT[layer] | {layer}] == []


@pytest.mark.parametrize("layer", sorted(MAY_IMPORT.keys() - {"runtime", "demo"}))
def test_collectives_and_private_names_stay_in_runtime(layer):
    private = re.compile(r"(torch|lightning|pytorch_lightning)(\.\w+)*\._[a-zA-Z]|torch\.distributed")
    assert [(file, name) for file, name in imports(layer) if private.match(name)] == []
    used = re.compile(r"\b(torch|trainer|strategy|precision_plugin|fit_loop|module|optimizer|ddp)\._[a-zA-Z]")
    assert [file.name for file in (PACKAGE / layer).rglob("*.py") if used.search(file.read_text())] == []


def test_checks_know_nothing_of_lightning_or_files():
    assert [each for each in imports("checks") if re.match(r"(pytorch_)?lightning\.|pathlib|os\b|io\b", each[1])] == []
