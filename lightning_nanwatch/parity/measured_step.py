"""One ``training_step`` under a real ``Trainer``, with its activations, loss and gradients recorded.

This changes the module, so pass a copy, in a child rank that has joined a process group. Plain all-reduces average the
gradients after each backward pass, because DDP's wrapper would need options that depend on the model.
"""

import random
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_nanwatch.adapters.lightning.bare_trainer import lightning_of
from lightning_nanwatch.adapters.lightning.step_function import optimizer_proxies
from lightning_nanwatch.batchnorm.layers import synchronize, synchronize_torch_layers, unsynced_layers
from lightning_nanwatch.parity.measured import Measured, Outputs
from lightning_nanwatch.parity.shared_noise import SharedNoise
from lightning_nanwatch.utils.patches import Patches
from lightning_nanwatch.utils.tensors import has_values


class _Finished(BaseException):
    """Leaves ``fit`` before the hooks that end an epoch or a run."""


def measure_step(
    module: LightningModule, batch: Any, device: torch.device, noise: SharedNoise, sync_batchnorm: bool, folder: str
) -> Measured:
    pl = lightning_of(module)
    world_size = dist.get_world_size()
    environments = import_module(f"{pl.__name__}.plugins.environments")
    recorder = _Recorder(module, noise, sync_batchnorm)

    class Strategy(pl.strategies.DDPStrategy):  # type: ignore[name-defined]
        def configure_ddp(self) -> None:
            pass

        def all_gather(self, tensor: Tensor, group: object = None, sync_grads: bool = False) -> Tensor:
            # On one device nothing is gathered, so no gradient is lost.
            return tensor.unsqueeze(0) if world_size == 1 else super().all_gather(tensor, group, sync_grads)

    warnings.simplefilter("ignore")
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    _seed()
    hooks = ("on_train_start", "on_train_batch_start", "on_before_backward", "on_after_backward", "on_train_batch_end")
    callback = type("Recorder", (pl.Callback,), {hook: staticmethod(getattr(recorder, hook)) for hook in hooks})
    vars(module).update(configure_callbacks=list)
    if module.automatic_optimization:
        vars(module).update(configure_optimizers=partial(_optional, module.configure_optimizers))
    trainer = pl.Trainer(
        accelerator=device.type,
        devices=world_size,
        strategy=Strategy(cluster_environment=environments.LightningEnvironment()),
        callbacks=[callback()],
        logger=pl.loggers.logger.DummyLogger(),
        default_root_dir=folder,
        max_epochs=1000,
        limit_val_batches=0,
        use_distributed_sampler=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with suppress(_Finished), recorder.patches, torch.compiler.set_stance("force_eager"):
        trainer.fit(module, DataLoader([None], batch_size=1, collate_fn=lambda _: batch))  # type: ignore[arg-type]
    return recorder.measured


def _optional(configure_optimizers: Callable[[], Any]) -> Any:
    """Make the optimizers if possible. That may need the real run's data, and no update is made anyway."""
    with suppress(Exception):
        return configure_optimizers()
    return None


def _seed() -> None:
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


class _Recorder:
    def __init__(self, module: LightningModule, noise: SharedNoise, sync_batchnorm: bool) -> None:
        self.measured = Measured()
        self.patches = Patches()
        self._module = module
        self._noise = noise
        self._sync = sync_batchnorm
        self._state = {name: each for name, each in self._tensors() if has_values(each)}
        self._losses: list[float] = []
        self._outputs = Outputs(self.measured, dist.get_world_size())

    def _tensors(self) -> list[tuple[str, Tensor]]:
        return [*self._module.named_parameters(), *self._module.named_buffers()]

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        for name, tensor in self._tensors():  # `setup` may have built the layers anew
            if name in self._state and has_values(tensor) and self._state[name].shape == tensor.shape:
                tensor.detach().copy_(self._state[name])
        if self._sync:
            synchronize(module, self.patches)
        else:
            synchronize_torch_layers(module, self.patches)
        for name, layer in module.named_modules():
            if name and not isinstance(layer, torch.jit.ScriptModule):
                layer.register_forward_hook(partial(self._keep_output, name))
        self.measured.unsynced = unsynced_layers(module)
        if not module.automatic_optimization:
            for optimizer, wrapper in zip(trainer.optimizers, optimizer_proxies(trainer), strict=True):
                for owner in (optimizer, wrapper):
                    self.patches.set(owner, "step", partial(self._step, optimizer))

    def on_train_batch_start(self, *_: object) -> None:
        _seed()
        self._noise.begin()
        self.patches.callback(self._noise.close)

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        self._losses.append(float(loss.detach().sum()))

    def on_after_backward(self, trainer: Trainer, module: LightningModule) -> None:
        parameters = list(module.parameters())
        used = torch.tensor([each.grad is not None for each in parameters], dtype=torch.int32, device=module.device)
        dist.all_reduce(used)
        for parameter, users in zip(parameters, used.tolist(), strict=True):
            if users:
                own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
                share = own.detach().contiguous() / dist.get_world_size()
                dist.all_reduce(share)
                parameter.grad = share
        if module.automatic_optimization:
            self.on_train_batch_end()

    def on_train_batch_end(self, *_: object) -> None:
        if not self.measured.gradients:
            self._keep_gradients(self._module.parameters())
        self.measured.loss = sum(self._losses) if self._losses else None
        self.measured.first_loss = self.measured.loss
        self.measured.uncontrolled = self._noise.uncontrolled
        self.measured.gathered = self._noise.gathered
        self.measured.reduced = self._noise.reduced
        self.measured.noise_shapes = self._noise.shapes
        raise _Finished

    def _step(self, optimizer: torch.optim.Optimizer, closure: Callable[[], Any] | None = None, **_: object) -> Any:
        """Record the gradients without stepping. Adam would magnify rounding errors in gradients near zero."""
        loss = closure() if closure is not None else None
        self._keep_gradients(parameter for group in optimizer.param_groups for parameter in group["params"])
        return loss

    def _keep_gradients(self, parameters: Iterable[Tensor]) -> None:
        wanted = set(map(id, parameters))
        for name, parameter in self._module.named_parameters():
            if id(parameter) in wanted and parameter.grad is not None:
                self.measured.gradients.setdefault(name, parameter.grad.detach().to_dense().to("cpu", copy=True))

    def _keep_output(self, name: str, layer: nn.Module, inputs: object, output: object) -> None:
        self._outputs.keep(name, output)
