"""Files of format 1, written by an earlier release, still load and resume."""

import pickle

import pytest
import torch

from lightning_nanwatch import NanWatch, ParityError
from lightning_nanwatch._moved import MOVED
from lightning_nanwatch.cli import main
from tests.support.models import Net, alarms, fit, spoiled
from tests.support.ranks import ROOT, launch

STORED = ROOT / "tests" / "fixtures" / "format_1"


def test_pickled_callbacks_keep_their_options_and_guard_a_run(tmp_path):
    pack, *parts = pickle.loads((STORED / "callbacks.pkl").read_bytes())
    assert isinstance(pack, NanWatch) and len(parts) == 8
    for index, callbacks in enumerate(([pack], parts)):
        assert fit(tmp_path / str(index), Net(), spoiled(0, 0), callbacks).error is None
        assert [(each.kind, each.action) for each in alarms(tmp_path / str(index))] == [("nonfinite", "skip")]


def test_a_saved_config_resumes_its_checkpoint(tmp_path):
    arguments = ["--config", STORED / "config.yaml", "--ckpt_path", STORED / "digits.ckpt", "--trainer.max_epochs", 2]
    arguments += ["--trainer.default_root_dir", tmp_path]
    (ended,) = launch(lambda rank: main(["fit", *map(str, arguments)]), world=1)
    assert ended.value == 0, ended.error or ended.output
    before, after = (torch.load(each) for each in (STORED / "digits.ckpt", next(tmp_path.rglob("*.ckpt"))))
    assert after["global_step"] == 2 * before["global_step"]
    assert after["callbacks"]["NanWatch"]["skips"] == 2 * before["callbacks"]["NanWatch"]["skips"] > 0


@pytest.mark.parametrize(("module", "name"), [(module, name) for module, names in MOVED.items() for name in names])
def test_former_module_paths_can_be_unpickled(module, name):
    assert pickle.loads(f"clightning_nanwatch.{module}\n{name}\n.".encode()).__name__ == name


def test_a_former_path_gives_the_same_class():
    from lightning_nanwatch.parity.report import ParityError as former

    assert former is ParityError
