"""``nanwatch parity -- COMMAND`` on whole scripts. Each case starts several interpreters."""

import json
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.ranks import NANWATCH, run_command, torchrun

SCRIPTS = Path(__file__).with_name("scripts")
OF_TORCHRUN = ("plain", "no_loader", "gan", "sharded")
corpus = pytest.mark.parity


def command_of(words):
    name, *arguments = words.split()
    return [*(torchrun() if name in OF_TORCHRUN else [sys.executable]), str(SCRIPTS / f"{name}.py"), *arguments]


def parity(folder, command, *options):
    """The user's folder must be just as it was, and no process may be left."""
    (folder / "kept").mkdir()
    (folder / "kept" / "last.ckpt").write_text("three weeks of training")
    before = sorted(folder.rglob("*"))
    done = run_command(*NANWATCH, "parity", *options, "--", *command, cwd=folder, timeout=280)
    assert sorted(folder.rglob("*")) == before
    assert (folder / "kept" / "last.ckpt").read_text() == "three weeks of training"
    assert not [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(folder) and is_rank(each)]
    return done


def is_rank(process):
    return any(str(SCRIPTS) in word for word in process.cmdline())


def report_of(folder, words, *options):
    done = parity(folder, command_of(words), "--json", *options)
    assert done.returncode in (0, 1), done.stderr
    report = json.loads(done.stdout)
    assert done.returncode == (not report["ok"]) == bool(report["differences"])
    return report


def found(report):
    return {(each["what"], each["cause"]): each for each in report["differences"]}


HEALTHY = {
    "trainer noise timed scaled_rate": ([8, 16], [40, 20], [0.01, 0.02]),
    "trainer norm pack spawn gpus accumulate": ([16, 32], [20, 10], [0.01, 0.01]),
    "configured +devices=2 hydra.job.chdir=True": ([16, 16], [10, 10], [0.01, 0.01]),
    "configured fit --trainer.devices=2 --trainer.max_epochs=3": ([16, 16], [10, 10], [0.01, 0.01]),
    "plain norm sync_norm workers": ([8, 16], [20, 10], [0.1, 0.1]),
    "plain by_hand rank_0_validates fixed_global at_the_end": ([16, 16], [10, 10], [0.1, 0.1]),
    "plain over_size": ([8, 16], [20, 10], [0.1, 0.1]),
    "spawned": ([4, 8], [24, 12], [1e-3, 1e-3]),
    "spawned left": ([4, 8], [24, 12], [1e-3, 1e-3]),
    "no_loader": ([16, 32], [None, None], [0.01, 0.01]),
    "no_loader shrinking": ([32, 32], [None, None], [0.01, 0.01]),
    "gan": ([8, 16], [None, None], [1e-3, 1e-3]),
    "sharded": ([8, 16], [20, 10], [0.01, 0.01]),
    "sharded guard": ([8, 16], [20, 10], [0.01, 0.01]),
    "fabric": ([8, 16], [20, 10], [0.01, 0.01]),
}


@corpus
@pytest.mark.parametrize("words", HEALTHY)
def test_a_healthy_script_shows_its_recipe_and_no_difference(tmp_path, words):
    report = report_of(tmp_path, words)
    assert report["differences"] == []
    assert tuple(report["recipe"].values()) == HEALTHY[words]


FAULTY = {
    "trainer norm sum": [("gradient", "batchnorm", "body.1", None), ("gradient", "summed_loss", None, 0.5)],
    "trainer gather": [("gradient", "gather", ..., None)],
    "trainer whole_count unsynced local_centre scaled_decay": [
        ("logged", None, "train_acc", None),
        ("logged", "own_share", "val_loss", None),
        ("buffer", "local_buffer", "centre", None),
        ("update", "optimizer_setting", "body.0", None),
    ],
    "plain bypass": [("gradient", "not_averaged", "0", None)],
    "plain reduced_loss": [("gradient", "reduced_loss", None, 0.5)],
    "spawned own_count": [("gradient", "token_counts", ..., None)],
    "no_loader sum": [("gradient", "summed_loss", None, 0.5)],
}


@corpus
@pytest.mark.parametrize("words", FAULTY)
def test_each_fault_is_named_whatever_others_there_are(tmp_path, words):
    differences = report_of(tmp_path, words)["differences"]
    for what, cause, name, ratio in FAULTY[words]:
        fitting = [each for each in differences if each["what"] == what and cause in (None, each["cause"])]
        fitting = [each for each in fitting if name in (..., each["name"])]
        assert fitting and ratio in (None, pytest.approx(fitting[0]["ratio"], rel=1e-3)), differences


@corpus
def test_the_text_names_the_ratio_the_cause_and_the_recipe(tmp_path):
    done = parity(tmp_path, command_of("plain times_world"), "--samples", "4", "--val-batches", "1")
    assert done.returncode == 1, done.stderr
    assert "Gradient  ratio 2, which is N" in done.stdout and "remove that factor" in done.stdout
    assert "global batch                   8          16" in done.stdout and "a batch of 4 in place of 8" in done.stdout
    assert "Run 2: one rank" in done.stderr and "val_loss" not in done.stdout


@corpus
def test_a_last_validation_on_more_ranks_than_the_command_asks_for(tmp_path):
    report = report_of(tmp_path, "plain own_share at_the_end", "--devices", "3")
    assert (report["devices"], list(found(report))) == (3, [("logged", "own_share")])


TRAINS_ALONE = (
    "import torch; m = torch.nn.Linear(1, 1); o = torch.optim.SGD(m.parameters()); m.bias.backward(); o.step()"
)


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (["sh", "-c", "echo lost > kept/last.ckpt"], "Permission denied"),
        pytest.param([sys.executable, "-c", TRAINS_ALONE], "trains in one process", marks=corpus),
        pytest.param([sys.executable, "-c", "import time; time.sleep(99)"], "no further in 9 s", marks=corpus),
        pytest.param([sys.executable, "-I", "-c", "pass"], "has loaded the pack", marks=corpus),
        pytest.param(["train.py"], "Start a script with python", marks=corpus),
    ],
)
def test_what_cannot_be_compared_says_why(tmp_path, command, reason):
    done = parity(tmp_path, command, "--json", "--timeout", "9" if "9 s" in reason else "60")
    assert (done.returncode, done.stdout) == (2, "") and reason in done.stderr
