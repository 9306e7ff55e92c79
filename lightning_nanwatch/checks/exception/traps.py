"""Recognises the errors of DDP's reducer, and the errors that come from code which runs only on rank 0."""

import inspect
import re
from collections.abc import Sequence
from contextlib import suppress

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
_ONLY_RANK_0 = re.compile(r"rank_zero_only|is_global_zero|rank\s*==\s*0")


def explain(error: BaseException, rank: int, parameters: Sequence[str] = ()) -> dict[str, str]:
    """The ``Why`` and ``Next`` lines for an error that is known. ``parameters`` are in the order of DDP's indices."""
    text = str(error)
    for pattern, (why, remedy) in _REDUCER.items():
        if re.search(pattern, text):
            index = int(found[1]) if (found := re.search(r"Parameter at index (\d+)", text)) else len(parameters)
            return {
                "Why": why.format(parameter=[*parameters, "a parameter"][min(index, len(parameters))]),
                "Next": remedy,
            }
    return _on_other_ranks(error) if rank else {}


def _on_other_ranks(error: BaseException) -> dict[str, str]:
    if isinstance(error, AttributeError) and (method := _setter(error.obj, error.name)):
        why = f"{error.name} is set in {method}, which sets it only on rank 0"
        return {"Why": why, "Next": "set it in setup, which runs on every rank, or broadcast it"}
    if "_DummyExperiment" in str(error):
        return {"Why": "logger.experiment is real only on rank 0", "Next": "use it under trainer.is_global_zero"}
    return {}


def likely_trap(error: str) -> dict[str, str]:
    """The same lines for an error that rank 0 did not raise, where its text only suggests the reason."""
    if "NoneType" in error or error.startswith(("AttributeError", "UnboundLocalError", "NameError")):
        why = "this may be state that only rank 0 has. prepare_data and functions under rank_zero_only run only there"
        return {"Why": f"{why}, and the latter return None elsewhere", "Next": "make it in setup, or broadcast it"}
    if error.startswith(("FileNotFoundError", "EOFError", "UnpicklingError", "JSONDecodeError")):
        why = "this may be a file that only rank 0 writes, read before it was complete or on another node"
        return {"Why": why, "Next": "write it in prepare_data, or call trainer.strategy.barrier() before reading it"}
    return {}


def _setter(owner: object, attribute: str | None) -> str | None:
    """The name of the user's method that sets this attribute on rank 0 alone."""
    for name, method in (each for kind in type(owner).__mro__ for each in vars(kind).items()):
        with suppress(OSError, TypeError):
            code = inspect.getsource(method) if inspect.isfunction(method) else ""
            is_on_rank_0 = name == "prepare_data" or _ONLY_RANK_0.search(code)
            if is_on_rank_0 and re.search(rf"self\.{attribute}\b[^=\n(]*=[^=]", code):
                return name
    return None
