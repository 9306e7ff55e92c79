"""Lightning's ``FSDPStrategy`` with torch's FSDP1, on CPU ranks."""

import pytest
import torch
from lightning.pytorch.plugins.precision import FSDPPrecision
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from lightning_nanwatch import NanWatch, NanWatchError
from tests.support.faults import zeroed
from tests.support.models import alarms, batches, curve, loader, make_trainer, spoiled, the_alarm
from tests.support.ranks import launch, run_ranks
from tests.support.setups import Kinked


class OnCpu(FSDPStrategy):
    """Lightning asks for a GPU only if the strategy is its own class."""

    def _setup_model(self, model):
        wrapper = torch.distributed.fsdp.FullyShardedDataParallel
        return wrapper(model, device_id=torch.device("cpu"), mixed_precision=self.mixed_precision_config, **self.kwargs)


def named(model, kind):
    return [each for name, each in model.named_parameters() if name.endswith(kind)]


class TwoOptimizers(Kinked):
    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        """Each flat parameter is split between the two."""
        return [torch.optim.SGD(named(self, kind), 0.05) for kind in ("weight", "bias")]


def train(folder, data, model=Kinked, watch=True, plugins=None, on_nonfinite="raise", **fsdp):
    """Returns this rank's shards, and whether the run was stopped. Saving an FSDP1 checkpoint crashes on the CPU."""
    model, stopped = model(norm=nn.LayerNorm), False
    callbacks = [NanWatch(on_nonfinite, checkpoint_on_stop=False)] if watch else []
    options = {"use_distributed_sampler": False, "log_every_n_steps": 1, "plugins": plugins}
    try:
        make_trainer(folder, callbacks, strategy=OnCpu(**fsdp), **options).fit(model, loader(data))
    except NanWatchError:
        stopped = True
    return torch.cat([each.detach().flatten() for each in model.parameters()]), stopped


# FSDP1 allows a backward pass inside the step only if the outermost unit has no parameter of its own.
EVERY_LAYER = {"auto_wrap_policy": {nn.Linear, nn.LayerNorm}}
CASES = [({}, Kinked), ({"auto_wrap_policy": {nn.Linear}}, Kinked), (EVERY_LAYER, TwoOptimizers)]


@pytest.mark.parametrize(("fsdp", "model"), CASES)
def test_a_healthy_run_is_untouched_and_has_each_ranks_own_gradient_norm(tmp_path, fsdp, model):
    def job(rank):
        bare, watched = (train(tmp_path, batches(rank), model, watch, **fsdp)[0] for watch in (False, True))
        (whole := Kinked(norm=nn.LayerNorm)).loss(batches(rank)[0]).backward()
        own = named(whole, "weight" if model is TwoOptimizers else "")
        return torch.equal(bare, watched), float(nn.utils.get_total_norm([each.grad for each in own]))

    for rank, (is_same, norm) in enumerate(run_ranks(job)):
        assert is_same and curve(tmp_path, f"rank_{rank}", "nanwatch/grad_norm")[0] == pytest.approx(norm, rel=1e-4)
    assert not alarms(tmp_path)


@pytest.mark.parametrize(("fsdp", "model"), CASES)
def test_a_nan_gradient_is_its_ranks_and_not_the_links(tmp_path, fsdp, model):
    exits = launch(lambda rank: train(tmp_path, zeroed(rank), model, on_nonfinite="skip", **fsdp))
    assert not any(each.error for each in exits), exits[0].error
    assert all(each.value[1] and each.value[0].isfinite().all() for each in exits), exits
    incident = the_alarm(tmp_path)
    assert (incident.ranks, incident.origin, incident.batch_idx, incident.action) == ([1], "backward", 3, "raise")
    assert exits[0].output.count("NanWatch is reduced") == 1
    assert "on_nonfinite" not in incident.message and "_fsdp" not in incident.message


def test_a_nan_input_is_named(tmp_path):
    incident = the_alarm(tmp_path, lambda rank: train(tmp_path, spoiled(rank, 0)))
    assert (incident.ranks, incident.origin, incident.path) == ([0], "input", "batch[0]")


def test_the_ordinary_overflows_of_float16_stop_nothing(tmp_path):
    def job(rank):
        plugin = FSDPPrecision("16-mixed")
        plugin.scaler = ShardedGradScaler("cpu", init_scale=2.0**22)
        plugin.forward_context = lambda: torch.autocast("cpu", torch.float16)
        return train(tmp_path, batches(rank, 12), plugins=[plugin])[1], plugin.scaler.get_scale() < 2**20

    assert run_ranks(job) == [(False, True)] * 2
    assert not alarms(tmp_path)
