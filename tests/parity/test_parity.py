import os
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from lightning_nanwatch import check_parity
from lightning_nanwatch.cli import main
from lightning_nanwatch.parity.comparison import Case, check_cases
from lightning_nanwatch.parity.differences import ParityError
from lightning_nanwatch.parity.measured import Measured
from lightning_nanwatch.parity.report import compare
from lightning_nanwatch.utils.processes import is_running
from tests.support.models import NAN, Net, samples
from tests.support.ranks import ROOT, run_python


def net(loss=None):
    return Net(loss, norm=nn.LayerNorm, dropout=0.3)


def noisy(self, batch, _):
    x = batch[0] + torch.randn_like(batch[0]) * torch.randint(1, 4, (len(batch[0]), 1))
    loss = self.loss((F.alpha_dropout(x, 0.2, True), batch[1]))
    self.log("loss", loss, sync_dist=True)
    return {"loss": loss}


def logs_its_rate(self, batch, _):
    self.log("lr", self.optimizers().param_groups[0]["lr"])
    return self.loss(batch)


def padded_with_ones(self, batch, _):
    return F.cross_entropy(self(batch[0]), batch[1], ignore_index=1)


def contrastive(keep_gradient):
    def loss(self, batch, _):
        own = self(batch[0])
        every = self.all_gather(self(batch[0].flip(1)), sync_grads=keep_gradient).flatten(0, 1)
        return F.cross_entropy(own @ every.T, torch.arange(len(own)) + dist.get_rank() * len(own))

    return loss


def transformer():
    model = net(lambda self, batch, _: self.head(self.encoder(self.body(batch["x"].transpose(0, 1)))).square().mean())
    model.encoder = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.3)
    return model


class Manual(Net):
    def __init__(self):
        super().__init__(norm=nn.LayerNorm)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        self.optimizers().step()
        self.optimizers().zero_grad()


@pytest.fixture(scope="module")
def reports():
    x, y = batch = samples(12)
    cases = {
        "plain": Case(net(), batch),
        "noisy": Case(net(noisy), batch),
        "transformer": Case(transformer(), {"x": samples(60)[0].view(12, 5, 6), "names": list("abcdefghijkl")}),
        "contrastive": Case(net(contrastive(True)), batch),
        "logs_its_rate": Case(net(logs_its_rate), batch),
        "pad_id": Case(net(padded_with_ones), (x, torch.tensor([0, 1, 1, 1, 2, 2, 0, 1, 2, 2, 1, 1]))),
        "manual": Case(Manual(), batch),
        "synced": Case(Net(), batch, sync_batchnorm=True),
        "batchnorm": Case(Net(), batch),
        "hidden": Case(Net(lambda self, b, _: self.loss(b) * len(b[0])), batch),
        "summed_loss": Case(net(lambda self, b, _: self.loss(b) * len(b[0])), batch),
        "scaled_loss": Case(net(lambda self, b, _: self.loss(b) * self.trainer.world_size), batch),
        "gather": Case(net(contrastive(False)), batch),
        "token_counts": Case(net(), (x, y.masked_fill(torch.arange(12) < 3, -100))),
        "unequal_split": Case(net(), samples(7)),
    }
    state = torch.get_rng_state()
    found = check_cases(list(cases.values()), 3, "cpu", 90)
    assert torch.equal(state, torch.get_rng_state())
    assert all(each.grad is None for case in cases.values() for each in case.module.parameters())
    return dict(zip(cases, found, strict=True))


@pytest.mark.parametrize("name", ["plain", "noisy", "transformer", "contrastive", "logs_its_rate", "manual", "synced"])
def test_healthy_models_match(reports, name):
    report = reports[name]
    assert report.ok and report.module is None, report.message
    assert report.gradient_ratio == pytest.approx(1, abs=1e-4)
    assert report.parallel_loss == pytest.approx(report.single_loss, rel=1e-4)


@pytest.mark.parametrize(
    "cause", ["batchnorm", "summed_loss", "scaled_loss", "gather", "token_counts", "unequal_split"]
)
def test_signatures_are_explained(reports, cause):
    assert not reports[cause].ok and reports[cause].cause == cause, reports[cause].message


def test_batchnorm_hides_no_other_cause(reports):
    gradients = [(each.cause, each.ratio) for each in reports["hidden"].differences if each.what == "gradient"]
    assert gradients[0][0] == "batchnorm" and gradients[1:] == [("summed_loss", pytest.approx(1 / 3, rel=1e-3))]
    assert "with synced BatchNorm, the gradients agree" in reports["batchnorm"].message


def test_the_first_differing_module_is_named(reports):
    assert reports["batchnorm"].module == "body.1"


@pytest.mark.parametrize(("name", "ratio"), [("summed_loss", 1 / 3), ("scaled_loss", 3)])
def test_a_common_factor_is_measured(reports, name, ratio):
    assert reports[name].gradient_ratio == pytest.approx(ratio, rel=1e-4)


@pytest.mark.parametrize(("name", "counts"), [("pad_id", "1, 3, 2"), ("token_counts", "1, 4, 4")])
def test_token_counts_are_shown(reports, name, counts):
    assert f"{counts} in batch[1]" in str(reports[name])


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"devices": 1}, "at least 2"),
        ({"devices": 5}, "cannot be split"),
        ({"devices": 99, "accelerator": "cuda"}, "99 GPUs"),
        ({"accelerator": "abacus"}, "must be one of"),
    ],
)
def test_bad_arguments(options, text):
    with pytest.raises(ValueError, match=text):
        check_parity(net(), samples(4), **options)


def test_nan_is_an_error():
    with pytest.raises(ParityError, match="NaN or Inf on rank 1"):
        compare(Measured(1.0), [Measured(1.0), Measured(NAN)], [], [1, 1])


@pytest.mark.parametrize(
    ("fault", "timeout", "text"),
    [
        (lambda: 1 / 0, 60, "rank 1 raised ZeroDivisionError at test_parity.py"),
        (lambda: (print("last words"), os._exit(3)), 60, "rank 1 died with exit code 3.\n(?s:.*)last words"),
        (lambda: time.sleep(60), 15, "after 15 s: rank 0 was waiting .*; rank 1 was at test_parity.py"),
    ],
    ids=["error", "crash", "hang"],
)
@pytest.mark.slow
def test_failing_ranks_are_named_and_ended(tmp_path, fault, timeout, text):
    def step(self, batch, _):
        (tmp_path / str(os.getpid())).touch()
        return fault() if self.global_rank else self.loss(batch)

    with pytest.raises(ParityError, match=text):
        check_parity(net(step), samples(4), accelerator="cpu", timeout=timeout)
    assert not any(is_running(int(file.name)) for file in tmp_path.iterdir())


@pytest.mark.slow
def test_a_script_without_a_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import lightning, torch\n"
        "from lightning_nanwatch import check_parity\n"
        "class Model(lightning.LightningModule):\n"
        "    def training_step(self, batch, index):\n"
        "        return self.layer(batch).square().mean()\n"
        "model, batch = Model(), torch.randn(8, 4)\n"
        "model.layer = torch.nn.Linear(4, 2)\n"
        "model.training_step(batch, 0).backward()\n"
        "print(check_parity(model, batch).ok)\n"
    )
    done = run_python(script)
    assert done.stdout == "True\n", done.stderr


@pytest.mark.parametrize(
    ("flags", "code", "text"),
    [(["--no-sync-batchnorm"], 1, "features.1"), (["--devices", "1"], 2, "at least")],
)
def test_the_command(capsys, monkeypatch, flags, code, text):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # the config's seed is written there
    assert main(["parity", "--config", str(ROOT / "configs/digits.yaml"), *flags]) == code
    assert text in "".join(capsys.readouterr())
