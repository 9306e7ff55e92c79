"""The examples in the README and the docs run, and their links and option tables are true."""

import inspect
import os
import re
import shlex

import pytest
import torch
import yaml
from torch.utils.data import DataLoader

from lightning_nanwatch import NanWatch, __all__
from lightning_nanwatch.cli import main
from lightning_nanwatch.records.incident import KINDS, Incident
from tests.support.models import Net, Validated, dataset, fit, make_trainer, samples, spoiled
from tests.support.ranks import ROOT, launch, run_ranks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(*languages):
    found = ((page, re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S)) for page in PAGES)
    return [
        pytest.param(code, id=page.name) for page, each in found for language, code in each if language in languages
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples(code):
    """They are given a model, data and an earlier run's logs. Their trainers run on this test's ranks."""

    def job(rank):
        if "lightning_logs" in code:
            fit("lightning_logs/version_0", Net(), spoiled(rank, 0))
        names = {
            "Trainer": lambda callbacks, logger=True, **_: make_trainer(".", callbacks, logger=logger),
            "model": Validated(norm=torch.nn.LayerNorm if "parity" in code else torch.nn.BatchNorm1d),
            "loader": DataLoader(dataset(), 8),
            "batch": samples(8),
            "images": [torch.zeros(3, 8, 8)] * 2,
            "targets": [{"image_id": torch.tensor(1)}] * 2,
        }
        exec(code, names)

    run_ranks(job, 2 if ".fit(" in code or "guard(" in code else 1)


def commands():
    for block in blocks("bash", "sh"):
        for line in block.values[0].replace("\\\n", " ").splitlines():
            if "nanwatch " in line:
                yield pytest.param(line, id=block.id)


def run_in(folder, words, world=1):
    def job(_):
        os.chdir(folder)
        try:
            return main(words)
        except SystemExit as stop:
            return stop.code

    return launch(job, world)[0]


@pytest.fixture(scope="module")
def after_the_demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    (folder / "configs").symlink_to(ROOT / "configs")
    assert run_in(folder, ["demo", "--trainer.max_epochs=1"], 2).value == 0
    (checkpoint,) = folder.rglob("*.ckpt")
    (folder / "PATH.ckpt").symlink_to(checkpoint)
    return folder


@pytest.mark.parametrize("line", list(commands()))
def test_shell_examples(line, after_the_demo):
    """Those that need GPUs, a cluster or ten minutes are only held against the command's options."""
    words = shlex.split(line.partition("nanwatch ")[2], comments=True)
    if re.search("torchrun|srun|all_gpus|--soak", line):
        options = run_in(after_the_demo, [words[0], "--help"]).output
        assert all(word in options for word in words if word.startswith("--"))
        assert all((ROOT / word).exists() for word in words if word.startswith("configs/"))
    else:
        first = run_in(after_the_demo, words, 2 if words[0] in ("demo", "test") else 1)
        assert first.value == ("exits 1" in line), first.error or first.output


@pytest.mark.parametrize("code", blocks("yaml"))
def test_config_examples_hold_real_options(code):
    NanWatch(**yaml.safe_load(code)["nanwatch"])


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_page_option_kind_and_field_is_documented():
    assert all(f"docs/{page.name}" in PAGES[0].read_text() for page in PAGES[1:])
    assert all(f"::: lightning_nanwatch.{name}\n" in (ROOT / "docs/api.md").read_text() for name in __all__)
    options, incidents = (ROOT / "docs/callbacks.md").read_text(), (ROOT / "docs/incidents.md").read_text()
    assert all(f"| `{name}` |" in options for name in inspect.signature(NanWatch).parameters)
    assert all(f"`{name}`" in incidents for name in [*KINDS, *Incident("hang").to_dict()])
