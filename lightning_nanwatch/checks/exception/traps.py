"""Recognises the errors of DDP's wrapper and reducer, and the errors that come from code which runs only on rank 0."""

import re
from collections.abc import Sequence
from dataclasses import replace
from json import JSONDecodeError
from pickle import UnpicklingError

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_nanwatch.compat.dynamo import uncompiled
from lightning_nanwatch.records.evidence import Evidence

_REDUCER = {
    r"mark a variable ready only once|marked as ready twice": (
        "{parameter} got a gradient twice in one backward pass. Reentrant activation checkpointing does that if a "
        "layer is used more than once or with find_unused_parameters=True, and so does a second backward pass, or a "
        "use of the parameter outside the step",
        "pass use_reentrant=False to checkpoint, or static_graph=True to DDP; or make one backward pass of the sum",
    ),
    r"training graph has changed in this iteration": (
        "static_graph=True needs the same parameters to be used at every step, and this step used others",
        "pass find_unused_parameters=True to DDP in place of static_graph=True",
    ),
    r"gradient which is undefined, but still allreduced": (
        "a gradient was removed, or a custom backward returned None, for a parameter that DDP counts as used",
        "return zeros in place of None, and do not clear gradients between the micro-batches of one step",
    ),
    r"Expected to have finished reduction|parameters that were not used in producing the loss": (
        "some parameters got no gradient in the previous backward pass",
        "remove or freeze the layers that are not used, or pass find_unused_parameters=True if a branch skips them",
    ),
    r"expect_autograd_hooks_": (
        "a backward pass came with no forward call through DDP before it, which static_graph=True with gradient "
        "accumulation also causes",
        "turn static_graph off, and call each backward pass through manual_backward",
    ),
    r"DDP expects same model across all ranks|in this process with (sizes|strides).*appears not to match": (
        "the ranks have built different models",
        "compute sizes, such as that of a vocabulary or the number of classes, from the whole dataset on every rank",
    ),
}
_STATE = Evidence(
    why="this may be state that only rank 0 has. prepare_data and functions under rank_zero_only run only there, and "
    "logger.experiment is real only there",
    remedy="make it in setup, which runs on every rank, or broadcast it",
)
_FILE = Evidence(
    why="this may be a file that only rank 0 writes, read before it was complete or on another node",
    remedy="write it in prepare_data, or call trainer.strategy.barrier() before reading it",
)


def of_ddp(error: BaseException, parameters: Sequence[str]) -> Evidence | None:
    """Explain an error of DDP's wrapper or reducer. ``parameters`` are in the order of DDP's indices."""
    return _of_wrapper(error) if isinstance(error, AttributeError) else _of_reducer(error, parameters)


def _of_wrapper(error: AttributeError) -> Evidence | None:
    wrapper = uncompiled(error.obj) if isinstance(error.obj, nn.Module) else None
    if not isinstance(wrapper, (DistributedDataParallel, nn.DataParallel)):
        return None
    module = uncompiled(wrapper.module)
    if error.name not in dir(module):  # `hasattr` would run a property of the user's.
        return None
    return Evidence(
        why=f"{error.name} belongs to the {type(module).__name__} inside {type(wrapper).__name__}, and that wrapper "
        "does not pass attributes on",
        remedy=f"write .module.{error.name}. But call the wrapper itself for a forward pass that is trained on, or the "
        "gradients are not averaged",
    )


def _of_reducer(error: BaseException, parameters: Sequence[str]) -> Evidence | None:
    text = str(error) if isinstance(error, RuntimeError) else ""
    for pattern, (why, remedy) in _REDUCER.items():
        if re.search(pattern, text):
            index = re.search(r"Parameter at index (\d+)", text)
            parameter = dict(enumerate(parameters)).get(int(index[1]) if index else -1, "a parameter")
            return Evidence(why=why.format(parameter=parameter), remedy=remedy)
    return None


def unless_rank_0_raises(error: BaseException, is_in_hook: bool) -> Evidence | None:
    """Give the likely reason for this type of error, which holds only if rank 0 has not raised it too."""
    if isinstance(error, AttributeError) and hasattr(type(error.obj), "prepare_data"):
        return replace(_STATE, why=f"{error.name} is not set on this rank, and {_STATE.why}")
    if not is_in_hook:  # In a step or a loader, one rank's data is the likelier reason.
        return None
    if isinstance(error, (AttributeError, NameError, TypeError)):
        return _STATE
    return _FILE if isinstance(error, (FileNotFoundError, EOFError, UnpicklingError, JSONDecodeError)) else None
