"""The ways in which people train with Lightning. Each gives a model and the trainer's options."""

import torch
import torch.nn.functional as F
from lightning.pytorch import callbacks
from lightning.pytorch.callbacks import (
    EarlyStopping,
    ModelCheckpoint,
    RichProgressBar,
    StochasticWeightAveraging,
    TQDMProgressBar,
)
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from lightning_nanwatch import NanWatch
from tests.support.models import Net, Validated, batches, finite, fit, same


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.05, momentum=0.9)


def loss_scaler():
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256.0))


class Kinked(Validated):
    """A sample of zeros gives a finite loss and a NaN gradient, which only a look before the all-reduce can place."""

    def loss(self, batch):
        logits = self(batch[0])
        return F.cross_entropy(logits, batch[1]) + 1e-2 * (logits[:, 0].exp() * batch[0].abs().sum(1)).sqrt().mean()


class OwnHook(Kinked):
    def on_train_start(self):
        self.trainer.model.register_comm_hook(None, default_hooks.allreduce_hook)


class Sparse(Kinked):
    def __init__(self):
        super().__init__(optimizer=lambda p: torch.optim.SGD(p, 0.05))
        self.table = nn.Embedding(2, 3, sparse=True)

    def forward(self, x):
        return super().forward(x) + self.table((x[:, 0] > 0).long())


class Recomputed(Kinked):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, x):
        return self.head(checkpoint(self.body, x.clone().requires_grad_(), use_reentrant=self.reentrant))


class TwoOptimizers(Kinked):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            self.clip_gradients(optimizer, 1.0)
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.Adam(self.body.parameters(), 1e-2), sgd(self.head.parameters())]


class BareOptimizer(Kinked):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=False)
        self.manual_backward(self.loss(batch))
        optimizer.step()
        optimizer.zero_grad()


class Sharded(Kinked):
    def configure_model(self):
        for part in (self.body, self.head):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


class TensorParallel(Kinked):
    def __init__(self):
        super().__init__(norm=nn.Identity, optimizer=sgd)

    def configure_model(self):
        plan = {"body.0": ColwiseParallel(), "head": RowwiseParallel()}
        parallelize_module(self, self.device_mesh["tensor_parallel"], plan)


def compiled():
    model = Kinked()
    model.body = torch.compile(model.body, backend="aot_eager", fullgraph=True)
    return model


def with_unused():
    model = Kinked()
    model.unused = nn.Linear(2, 2)
    return model


def lbfgs():
    return Kinked(optimizer=lambda p: torch.optim.LBFGS(p, 0.1, max_iter=3, tolerance_grad=0, tolerance_change=0))


def fused():
    return Kinked(optimizer=lambda p: torch.optim.AdamW(p, 1e-2, fused=True))


def ddp(**options):
    return {"strategy": DDPStrategy(**options)}


def averaging():
    return [callbacks.WeightAveraging()] if hasattr(callbacks, "WeightAveraging") else []  # from Lightning 2.6


def beside(*others):
    bar = any("Bar" in type(each).__name__ for each in others)
    return {"beside": list(others), "enable_progress_bar": bar, "val": batches(9, 2), "enable_checkpointing": True}


SETUPS = {
    "find_unused_parameters": lambda: (with_unused(), ddp(find_unused_parameters=True)),
    "static_graph": lambda: (Kinked(), ddp(static_graph=True)),
    "gradient_as_bucket_view": lambda: (Kinked(), ddp(gradient_as_bucket_view=True)),
    "broadcast_buffers": lambda: (Kinked(), ddp(broadcast_buffers=False)),
    "comm_hook": lambda: (OwnHook(), {}),
    "fsdp2": lambda: (Sharded(), {"strategy": ModelParallelStrategy(2, 1)}),
    "bf16-mixed": lambda: (Kinked(), {"precision": "bf16-mixed"}),
    "16-true": lambda: (Kinked(optimizer=sgd), {"precision": "16-true"}),
    "64-true": lambda: (Kinked(), {"precision": "64-true"}),
    "fused": lambda: (fused(), {}),
    "sparse": lambda: (Sparse(), {}),
    "lbfgs": lambda: (lbfgs(), {}),
    "clipping": lambda: (Kinked(), {"gradient_clip_val": 0.1}),
    "two_optimizers": lambda: (TwoOptimizers(), ddp(find_unused_parameters=True)),
    "bare_optimizer": lambda: (BareOptimizer(), {}),
    "checkpointing": lambda: (Recomputed(False), {}),
    "reentrant_checkpointing": lambda: (Recomputed(True), {}),
    "compile": lambda: (compiled(), {}),
    "val_check_interval": lambda: (Kinked(), {"val": batches(9, 2), "val_check_interval": 1}),
    "callbacks": lambda: (Kinked(), beside(EarlyStopping("val_loss"), ModelCheckpoint(), TQDMProgressBar())),
    "weight_averaging": lambda: (Net(lambda s, b, _: Kinked.loss(s, b)), beside(*averaging(), RichProgressBar())),
}

#: Under a scaler a NaN gradient alone is an ordinary overflow, so these are given a NaN input.
SCALED = {
    "16-mixed": lambda: (Kinked(), {"plugins": [loss_scaler()]}),
    "16-mixed-fused": lambda: (fused(), {"plugins": [loss_scaler()]}),
}

#: Only for healthy runs, since they choose their own batches.
HEALTHY_ONLY = {
    "fast_dev_run": lambda: (Kinked(), {"fast_dev_run": 3, "val": batches(9, 3)}),
    "overfit_batches": lambda: (Kinked(), {"overfit_batches": 2, "max_epochs": 3}),
    "swa": lambda: (Kinked(), beside(StochasticWeightAveraging(0.01, 1)) | {"max_epochs": 2}),
}


def scaler(scale=2.0**16):
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))]


def run_setup(setup, folder, data, watch):
    model, options = setup()
    return fit(folder, model, data, [*options.pop("beside", []), *watch], **options)


def three_promises(folder, setup, healthy, faulty, exact=True):
    bare, watched = (run_setup(setup, folder / "healthy", healthy, each) for each in ([], [NanWatch()]))
    assert same(bare.state, watched.state)
    assert torch.equal(bare.random, watched.random)
    never = run_setup(setup, folder / "never", faulty[:3] + faulty[4:], [])
    skipped = run_setup(setup, folder / "faulty", faulty, [NanWatch("skip")])
    assert skipped.error is None
    assert same(never.state, skipped.state) if exact else finite(skipped.state)
