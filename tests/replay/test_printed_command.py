"""The ``Replay`` line of a real script is run as it is printed, from the folder in which the script was started."""

import os
import shlex

import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

from lightning_nanwatch import read_incidents
from tests.support.models import Net, fit, spoiled, the_alarm
from tests.support.ranks import NANWATCH, run_command, run_python

MODELS = """
import lightning as L, torch

class Base(L.LightningModule):
    def training_step(self, batch, index):
        return self.net(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

class Injected(Base):
    def __init__(self, net, outputs):
        super().__init__()
        self.net = torch.nn.Sequential(net, torch.nn.Linear(5, outputs))
        self.outputs = outputs

class Configured(Base):
    def __init__(self, cfg):
        super().__init__()
        self.save_hyperparameters(cfg)
        self.net = torch.nn.Linear(4, cfg.net.out_features)

class Wide(Base):
    def __init__(self, width=2):
        super().__init__()
        self.net = torch.nn.Linear(4, width)
"""
FIT = """
import hydra, lightning as L, torch
from omegaconf import OmegaConf
from lightning_nanwatch import NanWatch
import models

OmegaConf.register_new_resolver("plus_one", lambda value: value + 1)

def fit(model):
    data = torch.utils.data.DataLoader(torch.full((4, 4), torch.nan), 2)
    L.Trainer(accelerator="cpu", max_epochs=1, callbacks=[NanWatch()]).fit(model, data)
"""
HYDRA = """
@hydra.main("../conf", "config", version_base=None)
def main(cfg):
    fit({})

if __name__ == "__main__":
    main()
"""
CONFIG = """
width: 4
root: ${hydra:runtime.cwd}
model:
  _target_: models.Injected
  net: {_target_: torch.nn.Linear, in_features: 4, out_features: "${plus_one:${width}}"}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending",
    [
        HYDRA.format("hydra.utils.instantiate(cfg.model, outputs=3)"),
        HYDRA.format("models.Configured(cfg.model)"),
        "fit(models.Wide())",
        "class Own(models.Wide): pass\nfit(Own())",
    ],
    ids=["instantiated", "given_a_config", "beside_its_script", "no_main_guard"],
)
def test_the_command_works_as_printed(tmp_path, ending):
    for name, text in {"src/models.py": MODELS, "src/train.py": FIT + ending, "conf/config.yaml": CONFIG}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert run_python("src/train.py", "hydra.job.chdir=true", cwd=tmp_path).returncode
    (incident,) = read_incidents(tmp_path)
    replay = run_command(*NANWATCH, *shlex.split(incident.details["Replay"])[1:], cwd=tmp_path)
    assert (replay.returncode, replay.stdout.partition(":")[0]) == (1, "Reproduced"), replay.stderr
    assert len(read_incidents(tmp_path)) == 1
    if "instantiate" in ending:
        bundle = shlex.split(incident.details["Replay"])[2]
        (tmp_path / "conf/main.yaml").write_text("\ufeffdefaults: [config, _self_]\r\n")
        options = ["--config", "conf/main.yaml", "--script", "src/train.py"]
        assert run_command(*NANWATCH, "replay", bundle, *options, cwd=tmp_path).stdout.startswith("Reproduced")


class Sized(Net):
    def __init__(self, width=29):
        super().__init__()
        self.register_buffer("table", torch.zeros(width))


def test_a_default_size_is_trusted_only_if_the_model_shows_it(tmp_path):
    for name, width in {"nanwatch replay": 29, "replay_bundle": 31}.items():
        fit(tmp_path / str(width), Sized(width), spoiled(0, 0))
        assert the_alarm(tmp_path / str(width)).details["Replay"].startswith(name)


class Given(Net):
    def __init__(self, part=None):
        super().__init__()
        self.part = part


@pytest.mark.parametrize(
    "build",
    [lambda: Given(nn.ReLU()), lambda: Given("a token"), lambda: Given(OmegaConf.create()), type("Local", (Net,), {})],
)
def test_a_model_that_cannot_be_rebuilt_gets_the_python_call(tmp_path, build):
    fit(tmp_path, build(), spoiled(0, 0))
    assert the_alarm(tmp_path).details["Replay"] == f"replay_bundle({os.fspath(tmp_path / 'nanwatch/step_3')!r}, model)"
