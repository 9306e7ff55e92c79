"""``NANWATCH`` in the environment."""

import os
import sys
from functools import partial
from importlib import import_module
from unittest import mock

import pytest

from lightning_nanwatch import NanWatch
from tests.support.models import OWN, Net, loader, make_trainer, spoiled, the_alarm
from tests.support.ranks import ROOT, free_port, run_python, run_ranks
from tests.support.unchanged import Unchanged


def packs(trainer):
    return [each for each in trainer.callbacks if isinstance(each, NanWatch)]


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize(("value", "actions"), [("1", ["raise"]), (" Skip", ["skip"]), ("0", []), ("", [])])
def test_words(monkeypatch, package, value, actions):
    monkeypatch.setitem(os.environ, "NANWATCH", value)
    build = partial(import_module(package).Trainer, accelerator="cpu", logger=False)
    assert [each.on_nonfinite for each in packs(build())] == actions
    assert packs(build(callbacks=[own := NanWatch("warn")])) == [own]
    monkeypatch.undo()  # The check for leaks runs before the fixture's own teardown.


@pytest.mark.parametrize(
    "data",
    [
        b"on_nonfinite: skip\nhang_timeout: 1e3\nsilence: shared_rng\n",
        "nanwatch:\r\n  on_nonfinite: 'skip'  # r\xe9glage\r\n  hang_timeout: 1000\r\n"
        "  silence: [shared_rng]\r\n".encode("utf-16"),
    ],
)
def test_a_file_of_options(tmp_path, data):
    (tmp_path / "options.yaml").write_bytes(data)
    with mock.patch.dict(os.environ, NANWATCH=str(tmp_path / "options.yaml")):
        (watch,) = packs(make_trainer(tmp_path, []))
    assert (watch.on_nonfinite, watch.silence) == ("skip", ("shared_rng",))
    assert watch.hang_timeout == 1000


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "There is no file"),
        ("on_nan: skip", "on_nan"),
        ("on_nonfinite: ignore", "must be one of"),
        ("- skip", "lines such as"),
        ("a: [", "not a valid file"),
    ],
)
def test_a_bad_value_is_a_clear_error(tmp_path, text, words):
    if text is not None:
        (tmp_path / "options.yaml").write_text(text)
    with (
        mock.patch.dict(os.environ, NANWATCH=str(tmp_path / "options.yaml")),
        pytest.raises(ValueError, match=f"(?s)NANWATCH.*{words}"),
    ):
        make_trainer(tmp_path, [])


def test_without_the_variable_next_to_nothing_is_imported():
    code = "import sys, lightning_nanwatch.autoload as a; print(a.callbacks(), 'torch' in sys.modules)"
    assert run_python("-c", code).stdout == "[] False\n"


def test_a_pack_that_is_added_later_takes_its_place(tmp_path):
    with mock.patch.dict(os.environ, NANWATCH="1"):
        trainer = make_trainer(tmp_path, [], **OWN)
    trainer.callbacks.append(NanWatch("skip"))
    trainer.fit(Net(), loader(spoiled(0, 0)))
    assert the_alarm(tmp_path).action == "skip"


def test_under_lightning_cli_and_slurms_variables(tmp_path):
    def job(rank):
        from lightning.pytorch.cli import LightningCLI

        os.environ.update(NANWATCH="skip", SLURM_NTASKS="2", SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank))
        os.environ.update(SLURM_NTASKS_PER_NODE="2", SLURM_NODEID="0", SLURM_JOB_NAME="job", SLURM_JOB_ID="1")
        sys.argv = ["train.py"]
        options = {"accelerator": "cpu", "devices": 2, "max_epochs": 1, "default_root_dir": str(tmp_path), **OWN}
        cli = LightningCLI(Unchanged, args={"trainer": options}, run=False, save_config_callback=None)
        cli.trainer.fit(cli.model)
        return type(cli.trainer.strategy.cluster_environment).__name__

    assert run_ranks(job) == ["SLURMEnvironment"] * 2 and the_alarm(tmp_path).ranks == [1]


@pytest.mark.parametrize("launcher", ["hydra", "ddp_spawn", "torchrun"])
@pytest.mark.slow
def test_a_script_that_knows_nothing_of_the_pack(tmp_path, launcher):
    (tmp_path / "options.yaml").write_text("on_nonfinite: skip")
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    with mock.patch.dict(os.environ, NANWATCH="options.yaml", LAUNCHER=launcher):
        arguments = [*torchrun * (launcher == "torchrun"), ROOT / "tests" / "support" / "unchanged.py"]
        done = run_python(*arguments, *["hydra.job.chdir=True"] * (launcher == "hydra"), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert (the_alarm(tmp_path).ranks, the_alarm(tmp_path).action) == ([1], "skip")
