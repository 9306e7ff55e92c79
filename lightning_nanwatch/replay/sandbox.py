"""Isolates a model, so that rerunning its ``training_step`` changes nothing in it.

During a rerun, each module holds copies of its parameters, buffers, lists, dicts, tensors and generators, which covers
torchmetrics states. The copied parameters are new leaves that DDP does not know. Afterwards the original attributes are
put back. Changes to globals, files and other shared objects are not undone.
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
from torch.optim import Optimizer

from lightning_nanwatch.capture.weights import parameters_of
from lightning_nanwatch.compat.autograd import gradient_hooks
from lightning_nanwatch.compat.local_collectives import UnfaithfulReplayError
from lightning_nanwatch.compat.modules import own_buffers, own_parameters, replace_own
from lightning_nanwatch.replay.step_function import StepFunction
from lightning_nanwatch.utils.attributes import Numbers, held_tensors
from lightning_nanwatch.utils.patches import Patches
from lightning_nanwatch.utils.processes import signals_deferred
from lightning_nanwatch.utils.random_state import random_state_kept
from lightning_nanwatch.utils.tensors import has_values, is_sharded

Copier = Callable[[str, Tensor, bool], Tensor]
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


@dataclass
class Sandbox:
    parameters: dict[str, Tensor] = field(default_factory=dict)
    attributes: dict[str, Tensor] = field(default_factory=dict)  # Tensors that are neither parameters nor buffers.
    #: Frozen parameters are not copied. ``ReplayMode`` saves one only if the step writes to it.
    shared: list[Tensor] = field(default_factory=list)
    #: Under FSDP2, this holds the first gradients that are not finite, and the norms of the others.
    sharded_gradients: list[Tensor] = field(default_factory=list)
    has_own_generator: bool = False
    on_backward: Callable[[Tensor], None] = lambda loss: None
    on_step: Callable[[list[Tensor]], None] = lambda parameters: None


@contextmanager
def sandbox(
    function: StepFunction, device: torch.device, state: Mapping[str, Tensor], numbers: Numbers, copy_of: Copier
) -> Iterator[Sandbox]:
    """Give the model copies of its state for the length of the block.

    Args:
        state: Values, by name, that take the place of the model's own parameters and buffers.
        numbers: Values that take the place of its plain attributes.
        copy_of: Makes the copy of a parameter or buffer from its name and its values. If its last argument is
            true, it may return the same memory.
    """
    module = function.model
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
        raise UnfaithfulReplayError("a TorchScript module cannot be isolated")
    box = Sandbox()
    with Patches() as undo:
        undo.enter_context(signals_deferred())  # A signal handler that saved a checkpoint now would save the copies.
        undo.enter_context(random_state_kept(device))
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(torch.autocast(device.type, enabled=False))
        undo.enter_context(torch.autograd.set_multithreading_enabled(False))
        undo.enter_context(torch.autograd.set_detect_anomaly(False))
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.callback(torch.clear_autocast_cache)
        copies = _swap_state(function, box, undo, state, copy_of)
        _disable_optimizers(function.all_optimizers(), box, undo, copies)
        # Each rank keeps its own objects. Their size is sent first, so they cannot be answered op by op.
        undo.set(torch.distributed, "broadcast_object_list", lambda *_, **__: None)
        function.isolate(lambda loss: box.on_backward(loss), undo)
        box.attributes |= held_tensors(module)
        for path, layer in module.named_modules() if numbers else ():
            vars(layer).update({n.rpartition(".")[2]: v for n, v in numbers.items() if n.rpartition(".")[0] == path})
        yield box


def _swap_state(
    function: StepFunction, box: Sandbox, undo: Patches, state: Mapping[str, Tensor], copy_of: Copier
) -> dict[int, Tensor]:
    copies: dict[int, Tensor] = {}
    module = function.model
    takes_gradient = function.trainable()
    for name, parameter in module.named_parameters():
        if not is_sharded(parameter) and has_values(value := state.get(name, parameter)):
            is_dense = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
            is_frozen = is_dense and not takes_gradient[name]
            copied = nn.Parameter(copy_of(name, value, is_frozen), takes_gradient[name])
            box.shared += [copied] if is_frozen else []
            vars(copied).update({key: each for key, each in vars(parameter).items() if not key.startswith("_")})
            for hook in (gradient_hooks(parameter) or {}).values() if copied.requires_grad else ():
                copied.register_hook(hook)
            copies[id(parameter)] = box.parameters[name] = copied
            undo.callback(setattr, parameter, "grad", parameter.grad)  # A closure may hold the original.
            parameter.grad = None

    def stand_in(name: str, value: Any) -> Any:
        if isinstance(value, Tensor) and has_values(value):
            if id(value) not in copies:
                copies[id(value)] = box.attributes[name] = value.detach().clone()
            return copies[id(value)]
        if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
            box.has_own_generator = True
            return copy.deepcopy(value)
        if type(value) is list:
            return [copies.get(id(item), item) for item in value]
        return copy.copy(value) if type(value) in (dict, OrderedDict, defaultdict, set, deque, np.ndarray) else value

    def buffer_for(name: str, own: Tensor | None) -> Tensor | None:
        value = state.get(name, own)
        return copy_of(name, value, False) if value is not None and has_values(value) else value

    for prefix, layer in list(module.named_modules()):
        dot = f"{prefix}." if prefix else ""
        attributes = vars(layer)
        undo.callback(_put_back, attributes, dict(attributes))
        buffers = {key: buffer_for(dot + key, value) for key, value in own_buffers(layer).items()}
        parameters = {key: copies.get(id(value), value) for key, value in own_parameters(layer).items()}
        attributes.update({key: stand_in(dot + key, value) for key, value in attributes.items()})
        replace_own(layer, parameters, buffers)
    return copies


def _put_back(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    for key in attributes.keys() - saved.keys():
        del attributes[key]
    attributes.update(saved)


def _disable_optimizers(optimizers: list[Optimizer], box: Sandbox, undo: Patches, copies: dict[int, Tensor]) -> None:
    """Make the optimizers see the copies of the parameters, and take no step."""
    for optimizer in optimizers:
        groups = [{**g, "params": [copies.get(id(p), p) for p in g["params"]]} for g in optimizer.param_groups]

        def step(closure: Callable[[], Any] | None = None, groups: Any = groups, **_: Any) -> Any:
            loss = closure() if closure is not None else None
            box.on_step([parameter for group in groups for parameter in group["params"]])
            return loss

        for tensor in (each for each in parameters_of(optimizer) if id(each) not in copies and each.is_leaf):
            undo.callback(setattr, tensor, "grad", tensor.grad)  # It is outside the module, so it has no copy.
            tensor.grad = None
        undo.set(optimizer, "param_groups", groups)
        undo.set(optimizer, "state", defaultdict(dict))
        undo.set(optimizer, "step", step)
