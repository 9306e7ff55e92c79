"""A model's own ``training_step``, run so that it leaves no trace.

For the length of a replay each module holds copies: of its parameters, as new leaves that DDP knows nothing of, of
its buffers, and of its lists, dicts, tensors and generators, which covers torchmetrics states. Its attributes are
then put back. Objects that it shares with the outside, globals and files are beyond reach.
"""

import copy
import random
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_nanwatch.capture.optimizers import optimizers_of, unwrapped
from lightning_nanwatch.capture.weights import parameters_of
from lightning_nanwatch.replay.local_collectives import UnfaithfulReplayError
from lightning_nanwatch.replay.replay_mode import NARROW
from lightning_nanwatch.utils.attributes import Numbers, held_tensors
from lightning_nanwatch.utils.patches import Patches
from lightning_nanwatch.utils.processes import signals_deferred
from lightning_nanwatch.utils.random_state import random_state_kept
from lightning_nanwatch.utils.tensors import has_values

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


@dataclass
class Sandbox:
    parameters: dict[str, Tensor] = field(default_factory=dict)
    attributes: dict[str, Tensor] = field(default_factory=dict)  # tensors that are neither parameter nor buffer
    has_own_generator: bool = False
    on_backward: Callable[[Tensor], None] = lambda loss: None
    on_step: Callable[[list[Tensor]], None] = lambda parameters: None


def is_compiled(module: nn.Module) -> bool:
    def compiled(layer: nn.Module) -> bool:
        marked = hasattr(layer.forward, "_torchdynamo_orig_callable") or hasattr(layer, "_orig_mod")
        return marked or layer._compiled_call_impl is not None

    return getattr(module, "_compiler_ctx", None) is not None or any(map(compiled, module.modules()))


def trainable(module: nn.Module) -> dict[str, bool]:
    """Which parameters take gradients, not counting a ``toggle_optimizer`` that is in force."""
    untoggled = getattr(module, "_param_requires_grad_state", {})
    return {name: untoggled.get(each, each.requires_grad) for name, each in module.named_parameters()}


def _nothing(*_: Any, **__: Any) -> None:
    pass


@contextmanager
def sandbox(
    module: Any, device: torch.device, state: Mapping[str, Tensor], numbers: Numbers, widen: bool
) -> Iterator[Sandbox]:
    """Args:
    state: Values by name that take the place of the module's own parameters and buffers.
    numbers: Likewise for its plain attributes.
    widen: Make 16-bit tensors float32.
    """
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
        raise UnfaithfulReplayError("a TorchScript module cannot be isolated")
    box = Sandbox()
    with Patches() as undo:
        undo.enter_context(signals_deferred())  # a handler that saved a checkpoint now would save the copies
        undo.enter_context(random_state_kept(device))
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        undo.enter_context(torch.enable_grad())
        undo.enter_context(torch.autocast(device.type, enabled=False))
        undo.enter_context(torch.autograd.set_multithreading_enabled(False))
        undo.enter_context(torch.autograd.set_detect_anomaly(False))
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.callback(torch.clear_autocast_cache)
        twins = _swap_state(module, box, undo, state, lambda tensor: own_copy(tensor, device, widen))
        _disarm(module, box, undo, twins)
        box.attributes |= held_tensors(module)
        for path, layer in module.named_modules() if numbers else ():
            vars(layer).update({n.rpartition(".")[2]: v for n, v in numbers.items() if n.rpartition(".")[0] == path})
        yield box


def own_copy(tensor: Tensor, device: torch.device, widen: bool) -> Tensor:
    return tensor.detach().to(device, torch.float32 if widen and tensor.dtype in NARROW else None, copy=True)


def _swap_state(
    module: Any, box: Sandbox, undo: Patches, state: Mapping[str, Tensor], copy_of: Callable[[Tensor], Tensor]
) -> dict[int, Tensor]:
    twins: dict[int, Tensor] = {}
    takes_gradient = trainable(module)
    for name, parameter in module.named_parameters():
        if has_values(value := state.get(name, parameter)):
            twin = nn.Parameter(copy_of(value), takes_gradient[name])
            vars(twin).update({key: each for key, each in vars(parameter).items() if not key.startswith("_")})
            for hook in (parameter._backward_hooks or {}).values() if twin.requires_grad else ():
                twin.register_hook(hook)
            twins[id(parameter)] = box.parameters[name] = twin
            undo.callback(setattr, parameter, "grad", parameter.grad)  # in case a closure holds the real one
            parameter.grad = None

    def stand_in(name: str, value: Any) -> Any:
        if isinstance(value, Tensor) and has_values(value):
            if id(value) not in twins:
                twins[id(value)] = box.attributes[name] = value.detach().clone()
            return twins[id(value)]
        if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
            box.has_own_generator = True
            return copy.deepcopy(value)
        if type(value) is list:
            return [twins.get(id(item), item) for item in value]
        return copy.copy(value) if type(value) in (dict, OrderedDict, defaultdict, set, deque, np.ndarray) else value

    for prefix, layer in list(module.named_modules()):
        attributes, dot = vars(layer), f"{prefix}." if prefix else ""
        undo.callback(_put_back, attributes, dict(attributes))
        buffers = {key: state.get(dot + key, value) for key, value in layer._buffers.items()}
        buffers = {key: copy_of(t) if t is not None and has_values(t) else t for key, t in buffers.items()}
        parameters = {key: twins.get(id(value), value) for key, value in layer._parameters.items()}
        attributes.update({key: stand_in(dot + key, value) for key, value in attributes.items()})
        attributes.update(_buffers=buffers, _parameters=parameters)
        if hasattr(layer, "log_dict"):
            attributes.update(log=_nothing, log_dict=_nothing, print=_nothing, _param_requires_grad_state={})
    return twins


def _put_back(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    for key in attributes.keys() - saved.keys():
        del attributes[key]
    attributes.update(saved)


def _disarm(module: Any, box: Sandbox, undo: Patches, twins: dict[int, Tensor]) -> None:
    """Optimizers see the copies and take no step; schedulers, the scaler and checkpoints do nothing."""
    trainer = module.trainer
    undo.callback(setattr, trainer, "should_stop", trainer.should_stop)
    undo.set(trainer, "save_checkpoint", _nothing)
    # An object cannot be answered op by op, since its size is sent first. Each rank keeps its own.
    undo.set(trainer.strategy, "broadcast", lambda value, src=0: value)
    undo.set(torch.distributed, "broadcast_object_list", _nothing)

    def manual_backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
        box.on_backward(loss)
        module.backward(loss, *args, **kwargs)

    vars(module)["manual_backward"] = manual_backward
    wrappers = {id(unwrapped(each)): each for each in trainer.strategy._lightning_optimizers}
    for optimizer in optimizers_of(trainer):
        groups = [{**g, "params": [twins.get(id(p), p) for p in g["params"]]} for g in optimizer.param_groups]

        def step(closure: Callable[[], Any] | None = None, groups: Any = groups, **_: Any) -> Any:
            loss = closure() if closure is not None else None
            box.on_step([parameter for group in groups for parameter in group["params"]])
            return loss

        for tensor in (each for each in parameters_of(optimizer) if id(each) not in twins and each.is_leaf):
            undo.callback(setattr, tensor, "grad", tensor.grad)  # it is no part of the module, and has no copy
            tensor.grad = None
        undo.set(optimizer, "param_groups", groups)
        undo.set(optimizer, "state", defaultdict(dict))
        undo.set(optimizer, "step", step)
        if id(optimizer) in wrappers:
            undo.set(wrappers[id(optimizer)], "step", step)
    for config in trainer.lr_scheduler_configs:
        undo.set(config.scheduler, "step", _nothing)
    if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
        undo.set(scaler, "_enabled", False)
