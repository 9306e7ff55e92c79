"""The insides of FSDP. FSDP2 gathers a *unit* of parameters at a time. FSDP1 joins each unit into a flat parameter."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate, islice, pairwise
from traceback import walk_stack
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from lightning_nanwatch.compat.dispatch import outside_modes

WHOLE = slice(None)
#: FSDP1 puts this into the names of parameters.
WRAPPED = "_fsdp_wrapped_module."
#: FSDP2 makes its collectives in this file.
UNIT_FILE = "/_fsdp_param_group.py"
_IN_BETWEEN = (
    "lightning_nanwatch",
    "torch._dynamo",
    "torch.distributed.c10d_logger",
    "torch.distributed.distributed_c10d",
)


def is_called_by_fsdp() -> bool:
    """Whether the coming collective is one of FSDP's own, which moves only weights or finished gradients."""
    frames = (frame.f_globals.get("__name__", "") for frame, _ in islice(walk_stack(inspect.currentframe()), 16))
    callers = (name for name in frames if not name.startswith(_IN_BETWEEN))
    return next(callers, "").startswith("torch.distributed.fsdp")


def _states(model: nn.Module) -> list[Any]:
    layers: list[Any] = [layer for layer in model.modules() if hasattr(layer, "_get_fsdp_state")]
    return list(dict.fromkeys(layer._get_fsdp_state() for layer in layers))


def _units(model: nn.Module) -> list[Any]:
    units: list[Any] = []
    for state in _states(model):
        units += getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
    return [unit for unit in units if unit is not None]


def compute_device(model: nn.Module) -> torch.device | None:
    """The device on which FSDP runs this model. Under CPU offload its parameters lie elsewhere."""
    of_fsdp1 = (vars(layer).get("compute_device") for layer in model.modules() if "_handle" in vars(layer))
    return next(filter(None, [*(unit.device for unit in _units(model)), *of_fsdp1]), None)


def shards_of(model: nn.Module) -> list[Tensor]:
    """The parameters that an optimizer holds under FSDP2. A unit that is gathered shows others in their place."""
    return [entry.sharded_param for unit in _units(model) for entry in unit.fsdp_params]


def is_data_parallel_only(model: nn.Module) -> bool:
    """Whether FSDP2 has units here, and shards no parameter that was split for tensor parallelism."""
    entries = [entry for unit in _units(model) for entry in unit.fsdp_params]
    return bool(entries) and not any(entry.is_dtensor for entry in entries)


def gradient_receivers(model: nn.Module) -> dict[int, tuple[Tensor, slice]]:
    """Map the id of each parameter that FSDP manages to the tensor that gets its gradient, and to its part of that."""
    entries = [entry for unit in _units(model) for entry in unit.fsdp_params if hasattr(entry, "_unsharded_param")]
    found = {id(entry.sharded_param): (entry._unsharded_param, WHOLE) for entry in entries}
    for layer in model.modules():
        flat = getattr(vars(layer).get("_handle"), "flat_param", None)
        if flat is not None and flat._params is not None:  # Otherwise the optimizer holds the flat parameter itself.
            spans = zip(pairwise([0, *accumulate(flat._numels_with_padding)]), flat._is_padding_mask, strict=True)
            parts = [slice(*span) for span, is_padding in spans if not is_padding]
            found |= {id(parameter): (flat, part) for parameter, part in zip(flat._params, parts, strict=True)}
    return found


class Units:
    """The units of a model under FSDP2, which have the same numbers on every rank."""

    def __init__(self, model: nn.Module) -> None:
        can_reset = any(hasattr(layer, "reset_iter_state") for layer in model.modules())
        self._states = _states(model) if can_reset else []
        self._units = _units(model) if can_reset else []

    def can_rerun(self, sharded: list[Tensor]) -> bool:
        """Whether FSDP2 alone shards these parameters, and torch can reset it after a step that has raised."""
        if any(unit._use_post_forward_mesh for unit in self._units):
            return False
        entries = [entry for unit in self._units for entry in unit.fsdp_params]
        managed = {id(entry.sharded_param) for entry in entries if not entry.is_dtensor}
        return bool(managed) and managed.issuperset(map(id, sharded))

    def reset(self) -> None:
        """Leave FSDP as between two steps, with every parameter sharded."""
        for state in self._states:
            if state._is_root:
                state._reset_iter_state()

    def join_gather(self, number: int) -> None:
        """Take part in another rank's all-gather of a unit."""
        self._units[number].unshard()
        self._units[number].wait_for_unshard()
        self._units[number].reshard()

    @contextmanager
    def alone(self, before_gather: Callable[[int], None], on_gradient: Callable[[Tensor], None]) -> Iterator[None]:
        """Let this rank run a step by itself. FSDP's own work passes through no dispatch mode.

        Args:
            before_gather: Gets the number of each unit for which the other ranks must call ``join_gather``.
            on_gradient: Gets each whole gradient, which is then thrown away and not reduced.
        """

        def unshard(number: int, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if _will_gather(self._units[number]):
                before_gather(number)
            original(*args, **kwargs)

        def post_backward(unit: Any, original: Callable[..., None], *args: Any) -> None:
            for gradient in _take_gradients(unit):
                on_gradient(gradient)
            original(*args)

        with ExitStack() as undo:
            undo.callback(self.reset)
            for number, unit in enumerate(self._units):
                changes = patch.multiple(
                    unit,
                    reduce_grads=False,
                    unshard=outside_modes()(partial(unshard, number, unit.unshard)),
                    wait_for_unshard=outside_modes()(unit.wait_for_unshard),
                    post_backward=outside_modes()(partial(post_backward, unit, unit.post_backward)),
                )
                undo.enter_context(changes)
                undo.callback(_take_gradients, unit)  # A step that has raised leaves some behind.
            yield


def _will_gather(unit: Any) -> bool:
    is_skipped = not unit.unshard_in_backward and unit._training_state.name == "PRE_BACKWARD"
    return unit._all_gather_result is None and not (unit.is_unsharded or is_skipped)


def _take_gradients(unit: Any) -> list[Tensor]:
    wholes = [entry._unsharded_param for entry in unit.fsdp_params if hasattr(entry, "_unsharded_param")]
    gradients = [whole.grad for whole in wholes if whole.grad is not None]
    for whole in wholes:
        whole.grad = None
    return gradients
