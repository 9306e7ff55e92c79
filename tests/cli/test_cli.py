"""The ``nanwatch`` command: dispatch, configs, misuse, and real launches."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from lightning_nanwatch import read_incidents
from lightning_nanwatch.cli import main
from lightning_nanwatch.cli.errors import UsageError
from tests.support.ranks import ROOT, launch, run_ranks

CONFIGS = ROOT / "configs"

USER_CODE = """
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from torch.utils.data import DataLoader

from lightning_nanwatch import NanWatch


class Net(LightningModule):
    def __init__(self, lr=0.1, extra: Any = None, nan_rank: int = -1, fail_in: str = ""):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
        self.lr, self.extra, self.nan_rank, self.fail_in = lr, extra, nan_rank, fail_in
        if fail_in == "init":
            raise ValueError("the user's own bug")

    def training_step(self, batch, batch_idx):
        if self.fail_in == "step":
            raise ValueError("the user's own bug")
        bad = self.global_rank == self.nan_rank and batch_idx == 1
        return self.layer(batch * (float("nan") if bad else 1.0)).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("score", self.layer(batch).mean(), sync_dist=True)

    def train_dataloader(self):
        return DataLoader(torch.arange(400.0).view(200, 2) / 400, batch_size=2)

    test_step = validation_step
    val_dataloader = test_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)

    def on_fit_start(self):
        print("packs:", sum(isinstance(each, NanWatch) for each in self.trainer.callbacks))


class Broken(Callback):
    def __init__(self):
        raise ValueError("the user's own bug")
"""

CONFIG = """\
# réglages
model:
  class_path: my_code.Net
  init_args:
    lr: 1e-3
    extra: {eps: 1e-8}
trainer:
  accelerator: cpu
  max_epochs: 1
  limit_train_batches: 3
  limit_val_batches: 1
  enable_progress_bar: false
"""

LISTED = """\
trainer:
  callbacks:
    - class_path: lightning_nanwatch.NanWatch
      init_args: {on_nonfinite: skip}
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "my_code.py").write_text(USER_CODE)
    (tmp_path / "config.yaml").write_text(CONFIG, encoding="utf-8")
    (tmp_path / "listed.yaml").write_text(LISTED)
    return tmp_path


def inside(folder, function):
    """Call ``function`` in a fresh process in ``folder``, and return its ``Exit``."""

    def body(rank):
        os.chdir(folder)
        return function()

    return launch(body, world=1, timeout=60)[0]


def nanwatch(folder, *lines):
    """Run command lines one after another. The ``Exit``'s value lists their exit statuses."""
    return inside(folder, lambda: [main(line.split()) for line in lines])


def test_help_imports_no_torch():
    code = "import sys; from lightning_nanwatch.cli import main; main(['--help']); main(['demo', '--help'])"
    code = f"import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); {code}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=30, check=True)
    assert "validate" in result.stdout
    assert result.stdout.endswith("False\n")


@pytest.mark.parametrize(("arguments", "message"), [([], "usage:"), (["fti"], "'fti' is not a command")])
def test_no_such_command(arguments, message, capsys):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


MISUSE = {
    "wrong option": ("--config config.yaml --nanwatch.on_nan skip", "on_nan"),
    "wrong value": ("--config config.yaml --nanwatch.on_nonfinite ignore", "ignore"),
    "wrong listed value": ("--config config.yaml --config bad_listed.yaml", "ignore"),
    "wrong trainer value": ("--config config.yaml --trainer.strategy dpp", "dpp"),
    "wrong key": ("--config config.yaml --config typo.yaml", "max_epoch"),
    "no model": ("", "model"),
    "missing file": ("--config nowhere.yaml", "nowhere.yaml"),
    "missing checkpoint": ("--config config.yaml --ckpt_path nowhere.ckpt", "nowhere.ckpt does not exist"),
    "not a checkpoint": ("--config config.yaml --ckpt_path my_code.py", "my_code.py is not a checkpoint"),
    "bad yaml": ("--config bad.yaml", "Line 2 has a tab"),
    "include cycle": ("--config loop.yaml", "loop.yaml includes itself"),
    "not settings": ("--config list.yaml", "list.yaml: expected `key: value`"),
    "empty file": ("--config empty.yaml", "empty.yaml: the file holds no settings"),
    "other encoding": ("--config latin.yaml", "latin.yaml: line 2 is not valid UTF-8"),
    "unknown module": ("--model nowhere.Net", "No module named 'nowhere'"),
    "unknown class": ("--model my_code.Nett", "Nett"),
    "too many gpus": ("--config config.yaml --trainer.accelerator cuda --trainer.devices 99", "needs 99 GPUs"),
}


@pytest.mark.parametrize(("arguments", "cause"), MISUSE.values(), ids=MISUSE)
def test_misuse_gets_a_short_message(project, arguments, cause):
    (project / "bad_listed.yaml").write_text(LISTED.replace("skip", "ignore"))
    (project / "typo.yaml").write_text("trainer:\n  max_epoch: 1\n")
    (project / "bad.yaml").write_text("trainer:\n\tmax_epochs: 1\n")
    (project / "loop.yaml").write_text("config: loop.yaml\n")
    (project / "list.yaml").write_text("- trainer\n")
    (project / "empty.yaml").write_text("# nothing yet\n")
    (project / "latin.yaml").write_text("trainer:\n  default_root_dir: café\n", encoding="latin-1")
    end = nanwatch(project, f"fit {arguments}")
    assert end.value == [2], end.error
    message = end.output[end.output.index("nanwatch fit: ") :]
    assert cause in message
    assert len(message.splitlines()) <= 11
    assert "Traceback" not in end.output


@pytest.mark.parametrize(
    ("present", "devices", "message"),
    [(0, "auto", "has none"), (2, 4, "needs 4 GPUs, but this machine has 2"), (2, [2], "needs 3"), (2, "0,1", "fits")],
)
def test_gpu_count(project, present, devices, message):
    def check():
        import torch

        from lightning_nanwatch.cli.gpus import check_gpus

        torch.cuda.device_count = lambda: present
        check_gpus("cpu", devices)
        try:
            check_gpus("cuda", devices)
        except UsageError as error:
            return str(error)
        return "fits"

    assert message in inside(project, check).value


@pytest.mark.parametrize(
    ("arguments", "last_line"),
    [
        ("--model.fail_in init", "ValueError: the user's own bug"),
        ("--model.fail_in step", "ValueError: the user's own bug"),
        ("--trainer.callbacks+ my_code.Broken", "the user's own bug"),
        ("--model my_imports.Net", "ModuleNotFoundError: No module named 'not_installed'"),
    ],
)
def test_the_users_errors_keep_their_traceback(project, arguments, last_line):
    (project / "my_imports.py").write_text("import not_installed\n")
    end = nanwatch(project, f"fit --config config.yaml {arguments}")
    assert end.error is not None, end.output
    assert f'File "{project}/my_' in end.error
    assert end.error.strip().endswith(last_line)


def loaded_settings(project, *arguments):
    def load():
        from lightning_nanwatch.cli.experiment import load_experiment

        try:
            model = load_experiment(arguments).model
        except UsageError as error:
            return str(error)
        return model.lr, model.extra

    end = inside(project, load)
    assert end.error is None, end.error
    return end.value


@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")]
)
def test_configs_load_however_they_were_saved(project, mark, encoding):
    (project / "saved.yaml").write_bytes((mark + CONFIG.replace("\n", "\r\n")).encode(encoding))
    assert loaded_settings(project, "--config=saved.yaml") == (1e-3, {"eps": 1e-8})


@pytest.mark.parametrize(
    ("encoding", "cause"),
    [("cp1252", "line 1 is not valid UTF-8"), ("utf-16-le", "UTF-8"), ("utf-16-be", "UTF-8"), ("utf-32", "U+0000")],
)
def test_other_encodings_are_refused_by_name(project, encoding, cause):
    (project / "saved.yaml").write_bytes(CONFIG.encode(encoding))
    message = loaded_settings(project, "--config=saved.yaml")
    assert message.startswith("saved.yaml: ")
    assert cause in message
    assert message.endswith("Save the file as UTF-8.")


def test_exponents_are_numbers_in_flags_too(project):
    flags = ["--model=my_code.Net", "--model.lr=1e-3", "--model.extra={eps: 1e-8}"]
    assert loaded_settings(project, *flags) == (1e-3, {"eps": 1e-8})


def test_shipped_configs_stack_and_load_without_gpus(project):
    def load():
        from lightning_nanwatch.cli.experiment import load_experiment

        found = []
        for name in ("cpu_2_ranks", "one_gpu", "all_gpus", "multi_node"):
            settings = load_experiment(["--config=config.yaml", f"--config={CONFIGS / name}.yaml"]).trainer_settings
            assert [type(each).__name__ for each in settings["callbacks"]] == ["NanWatch"]
            found.append(tuple(settings[key] for key in ("accelerator", "devices", "num_nodes", "max_epochs")))
        return found

    end = inside(project, load)
    assert end.value == [("cpu", 2, 1, 1), ("gpu", 1, 1, 1), ("gpu", "auto", 1, 1), ("gpu", "auto", 2, 1)], end.error


def test_runs_again_and_from_the_saved_config(project):
    saved = "lightning_logs/version_0/config.yaml"
    checkpoint = "lightning_logs/version_0/checkpoints/epoch=0-step=3.ckpt"
    end = nanwatch(
        project,
        "fit --config config.yaml --nanwatch.on_nonfinite skip",
        f"fit --config {saved}",
        f"validate --config {saved} --ckpt_path {checkpoint}",
        f"test --config {saved} --ckpt_path {checkpoint} --trainer.limit_test_batches 1",
    )
    assert end.value == [0] * 4, end.error or end.output
    assert (project / saved).read_text() == (project / "lightning_logs/version_1/config.yaml").read_text()
    assert yaml.safe_load((project / saved).read_text())["nanwatch"]["on_nonfinite"] == "skip"

    def load():
        from lightning_nanwatch.cli.experiment import load_experiment

        return load_experiment(["--config", "lightning_logs/version_2/config.yaml"]).ckpt_path

    assert inside(project, load).value == checkpoint


def test_without_a_logger_the_users_config_is_left_alone(project):
    line = "fit --config config.yaml --trainer.logger false"
    end = nanwatch(project, line, line, "fit --config nanwatch/config.yaml --trainer.max_epochs 2")
    assert end.value == [0] * 3, end.error or end.output
    assert (project / "config.yaml").read_text(encoding="utf-8") == CONFIG
    assert yaml.safe_load((project / "nanwatch/config.yaml").read_text())["trainer"]["max_epochs"] == 1


@pytest.mark.parametrize(("flag", "status", "action"), [("", 0, "skip"), ("--nanwatch.on_nonfinite raise", 1, "raise")])
def test_a_listed_pack_is_the_only_one(project, flag, status, action):
    first = f"fit --config config.yaml --config listed.yaml --model.nan_rank 0 {flag}"
    end = nanwatch(project, first, "fit --config lightning_logs/version_0/config.yaml")
    assert end.value == [status] * 2, end.error or end.output
    assert end.output.count("packs: 1") == 2
    for version in (0, 1):
        incidents = read_incidents(project / f"lightning_logs/version_{version}/nanwatch/incidents.jsonl")
        assert [each.action for each in incidents if each.kind == "nonfinite"] == [action]


def test_two_nodes_under_an_external_launcher(project):
    def node(rank):
        os.chdir(project)
        devices = ["--config", str(CONFIGS / "multi_node.yaml"), "--trainer.accelerator=cpu", "--trainer.devices=1"]
        return main(["fit", "--config=config.yaml", *devices, "--model.nan_rank=1"])

    assert run_ranks(node, world=2, nodes=2) == [1, 1]


def test_a_stop_under_the_fork_launcher_exits_1(project):
    def run():
        for name in ("MASTER_PORT", "WORLD_SIZE", "RANK", "LOCAL_RANK", "NODE_RANK"):
            del os.environ[name]
        devices = ["--trainer.devices=2", "--trainer.strategy=ddp_fork"]
        return main(["fit", "--config=config.yaml", *devices, "--model.nan_rank=1"])

    end = inside(project, run)
    assert end.value == 1, end.error
    assert "Traceback" not in end.output


@pytest.mark.slow
def test_the_installed_command_launches_ranks_and_exits_1_on_a_stop(project):
    command = [Path(sys.executable).with_name("nanwatch"), "fit", "--config=config.yaml", "--model.nan_rank=1"]
    command += ["--config", CONFIGS / "cpu_2_ranks.yaml"]
    result = subprocess.run(command, cwd=project, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1, result.stderr
    assert "Traceback" not in result.stderr
    incidents = read_incidents(project / "lightning_logs/version_0/nanwatch/incidents.jsonl")
    assert [list(each.ranks) for each in incidents if each.kind == "nonfinite"] == [[1]]
