"""The examples in the README and the docs run, and their output, links and option tables are true."""

import inspect
import os
import re
import runpy
import shlex
import sys

import pytest
import torch
import yaml
from torch.utils.data import DataLoader

from lightning_nanwatch import NanWatch, __all__
from lightning_nanwatch.cli import main
from lightning_nanwatch.cli.run_options import read_options, split_command
from lightning_nanwatch.records.incident import KINDS, Incident
from tests.support.models import Net, Validated, dataset, fit, make_trainer, samples, spoiled
from tests.support.ranks import ROOT, launch, run_ranks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = [page for page in PAGES if page.parent.name == "guides"]


def blocks_of(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S)
    return [code for language, code in found if language in languages]


def script_name(code):
    """A block that opens with a file's name is a whole script, which a command of its guide runs."""
    match = re.match(r"# (\w+\.py)\n", code)
    return match[1] if match else None


def blocks(*languages):
    found = [(page, code) for page in PAGES for code in blocks_of(page, *languages)]
    return [
        pytest.param(code, id=page.name, marks=[pytest.mark.slow] * (page.name == "parity.md"))
        for page, code in found
        if not script_name(code)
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
        os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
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
@pytest.mark.slow
def test_shell_examples(line, after_the_demo):
    """Those that need GPUs, a cluster or ten minutes are only held against the command's options."""
    words = shlex.split(line.partition("nanwatch ")[2], comments=True)
    if words[0] == "run":
        own, command = split_command(words[1:])
        read_options(own)
        assert command and all((ROOT / word).exists() for word in command if word.startswith("examples/"))
    elif "--" in words:
        options = run_in(after_the_demo, [words[0], "--help"]).output
        assert all(word in options for word in words[: words.index("--")] if word.startswith("--"))
    elif re.search("torchrun|srun|all_gpus|cuda:|--soak", line):
        options = run_in(after_the_demo, [words[0], "--help"]).output
        assert all(word in options for word in words if word.startswith("--"))
        assert all((ROOT / word).exists() for word in words if word.startswith("configs/"))
    else:
        first = run_in(after_the_demo, words, 2 if words[0] in ("demo", "test") else 1)
        assert first.value == 0, first.error or first.output


def output_of(command, folder):
    """What the ranks of a guide's command print."""
    program, *words = shlex.split(command)
    if program == "nanwatch" and words[0] != "demo":
        return run_in(folder, words).output

    def job(_):
        os.chdir(folder)
        if program == "python":
            runpy.run_path(words[0], run_name="__main__")
        else:
            main(words)

    return "".join(each.output + (each.error or "") for each in launch(job))


def comparable(text):
    """Leave out what differs between machines: hosts, times, line numbers, measured values and line breaks."""
    text = re.sub(r"\(\S+, (cpu|cuda:\d)\)", "(HOST)", text)
    text = re.sub(r"on (cpu|cuda\S*) in", "on DEVICE in", text)
    text = re.sub(r"\.py:\d+", ".py:LINE", text)
    text = re.sub(r"\b\d+ s\b", "TIME", text)
    text = re.sub(r"\b\d+(\.\d+(e[+-]\d+)?|e[+-]\d+)", "VALUE", text)
    return " ".join(text.split())


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.name)
@pytest.mark.slow
def test_a_guides_commands_print_what_it_shows(guide, tmp_path):
    """The commands run in order, in one folder. A line of three dots stands for any output."""
    for name in ("configs", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    for code in filter(script_name, blocks_of(guide, "python")):
        (tmp_path / script_name(code)).write_text(code)
    sessions = blocks_of(guide, "console")
    assert sessions
    for session in sessions:
        command, _, shown = session.partition("\n")
        rest = comparable(output_of(command.removeprefix("$ "), tmp_path))
        for part in filter(None, map(comparable, re.split(r"^\.\.\.$", shown, flags=re.M))):
            assert part in rest
            rest = rest.partition(part)[2]


def test_the_readme_shows_the_output_of_a_guide():
    (shown,) = blocks_of(ROOT / "README.md", "text")
    assert shown in (ROOT / "docs/guides/nan.md").read_text()


@pytest.mark.parametrize("code", blocks("yaml"))
def test_config_examples_hold_real_options(code):
    NanWatch(**yaml.safe_load(code)["nanwatch"])


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_page_option_kind_and_field_is_documented():
    assert all(page.relative_to(ROOT).as_posix() in PAGES[0].read_text() for page in PAGES[1:])
    assert all(f"::: lightning_nanwatch.{name}\n" in (ROOT / "docs/api.md").read_text() for name in __all__)
    options, incidents = (ROOT / "docs/callbacks.md").read_text(), (ROOT / "docs/incidents.md").read_text()
    assert all(f"| `{name}` |" in options for name in inspect.signature(NanWatch).parameters)
    assert all(f"`{name}`" in incidents for name in [*KINDS, *Incident("hang").to_dict()])
