"""What a user installs, run away from the checkout: a wheel built from the source archive, or a git URL."""

import os
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from lightning_nanwatch import read_incidents
from tests.support.ranks import ROOT, torchrun

PACKAGE = "lightning_nanwatch"


def run(*command, cwd, env=None, status=0):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=180)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def build(kind, source, into):
    run(sys.executable, "-c", f"from setuptools import build_meta; build_meta.build_{kind}({str(into)!r})", cwd=source)
    (built,) = into.iterdir()
    return built


def copy_of_the_source(folder):
    source = folder / "source"
    for name in (PACKAGE, "configs"):  # the package reaches the configs through a link, which the build must follow
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    return source


def install(requirement, target):
    options = ["--no-deps", "--no-index", "--no-compile", "--no-build-isolation", "--target", target]
    run(sys.executable, "-m", "pip", "install", *options, requirement, cwd=target.parent)
    return target


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    source = copy_of_the_source(folder)
    archive = build("sdist", source, folder / "sdist")
    shutil.rmtree(source)
    run("tar", "xzf", archive, cwd=folder)
    return build("wheel", folder / archive.name.removesuffix(".tar.gz"), folder / "wheel")


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("installed"))


@pytest.fixture
def python(installed, tmp_path):
    """Run this interpreter in an empty folder, with the installed package ahead of the checkout."""
    env = {**os.environ, "PYTHONPATH": str(installed)}
    return lambda *arguments, status=0: run(sys.executable, *arguments, cwd=tmp_path, env=env, status=status)


@pytest.mark.slow
def test_the_wheel_holds_every_module_and_data_file_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {path.relative_to(ROOT).as_posix() for path in (ROOT / PACKAGE).rglob("*.py")}
    configs = {f"{PACKAGE}/demo/{path.relative_to(ROOT).as_posix()}" for path in (ROOT / "configs").rglob("*.yaml")}
    assert {f"{PACKAGE}/demo/configs/{name}.yaml" for name in ("digits", "scenarios/bad-device")} <= configs
    assert shipped == modules | configs | {f"{PACKAGE}/py.typed", f"{PACKAGE}/reporting/page.html"}


@pytest.mark.slow
def test_a_git_url_installs_the_same_files_as_the_wheel(installed, tmp_path):
    def contents(target):
        files = (path for path in (target / PACKAGE).rglob("*") if path.is_file() and path.suffix != ".pyc")
        return {path.relative_to(target): path.read_bytes() for path in files}

    source = copy_of_the_source(tmp_path)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--message", "source"]):
        run("git", *author, *command, cwd=source)
    target = install(f"git+{source.as_uri()}", tmp_path / "installed")
    assert contents(target) == contents(installed)
    assert (target / "bin" / "nanwatch").is_file()


@pytest.mark.slow
def test_the_demo_runs_from_the_wheel(python, installed, tmp_path):
    assert Path(python("-c", f"from {PACKAGE}.demo import CONFIGS; print(CONFIGS)").strip()).is_relative_to(installed)
    assert "Final validation accuracy" in python(installed / "bin" / "nanwatch", "demo")
    assert "nonfinite" in {incident.kind for incident in read_incidents(tmp_path)}


@pytest.mark.slow
def test_the_three_ways_in_work_from_the_wheel(python, installed, tmp_path):
    (tmp_path / "train.py").write_text((ROOT / "tests" / "support" / "unchanged.py").read_text())
    code = """
import os, torch, lightning.pytorch as pl, lightning_nanwatch as pack, train
os.environ["NANWATCH"] = "skip"
trainer = pl.Trainer(accelerator="cpu", logger=pl.loggers.CSVLogger("."), max_epochs=1, log_every_n_steps=1)
trainer.fit(model := train.Unchanged())
with pack.guard(model.layer, model.configure_optimizers(), "skip") as watch:
    watch.step(lambda layer, batch: layer(batch).sum(), torch.full((2, 2), torch.nan))
    print(pack.__file__, watch.ok())
"""
    assert f"{installed / PACKAGE / '__init__.py'} False" in python("-c", code)
    assert "nanwatch/train_loss/rank_0" in next(tmp_path.rglob("metrics.csv")).read_text()
    assert "callbacks_factory" in next(installed.glob("*.dist-info/entry_points.txt")).read_text()


@pytest.mark.slow
def test_an_unchanged_script_is_guarded_from_the_wheel(python, installed, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    printed = python(installed / "bin" / "nanwatch", "run", "--", *torchrun(), "examples/bad_device.py", status=1)
    assert str(installed / PACKAGE) in printed and str(ROOT / PACKAGE) not in printed
    assert read_incidents(tmp_path)[0].cause == "device"


@pytest.mark.slow
def test_without_its_extra_the_demo_names_it(python, installed):
    printed = python("-S", installed / "bin" / "nanwatch", "demo", status=2)  # -S hides every dependency
    assert "[demo]" in printed
    assert "Traceback" not in printed


@pytest.mark.slow
def test_help_answers_within_a_second(python, installed):
    def seconds():
        start = time.perf_counter()
        assert "usage: nanwatch" in python(installed / "bin" / "nanwatch", "--help")
        return time.perf_counter() - start

    assert any(seconds() < 1 for _ in range(3))  # a busy machine may slow one try
