"""The switch of ``torch.compile``, and the marks that it leaves."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from types import CodeType, ModuleType
from typing import Any

from torch import nn

try:
    from torch._C._dynamo.eval_frame import set_eval_frame as set_eval_frame
except ImportError:  # Dynamo then compiles what our wrappers call, and falls back to eager code where it cannot.

    def set_eval_frame(callback: Any) -> Any:  # type: ignore[misc]
        return None


#: Dynamo's marks on a function are attributes whose names begin like this.
MARK_PREFIX = "_torchdynamo"


def uncompiled(model: nn.Module) -> nn.Module:
    """The module that ``torch.compile`` has wrapped, or the model itself."""
    children: Any = model._modules  # That of a TorchScript module is no dict.
    return children["_orig_mod"] if "_orig_mod" in children else model  # noqa: SIM401


def is_compiled(target: object) -> bool:
    """Whether this function, or this module or any layer in it, is compiled."""
    if not isinstance(target, nn.Module):
        return hasattr(target, "_torchdynamo_orig_callable")
    return any(
        uncompiled(layer) is not layer or layer._compiled_call_impl is not None or is_compiled(layer.forward)
        for layer in target.modules()
    )


def has_compiled() -> bool:
    """Whether dynamo has compiled anything in this process."""
    return import_module("torch._dynamo.convert_frame").FRAME_COUNTER > 0


@contextmanager
def before_compiling(callback: Callable[..., None]) -> Iterator[None]:
    """Within the block, call this before dynamo traces anything."""
    handler = import_module("torch._dynamo.callback").callback_handler
    handler.register_start_callback(callback)
    try:
        yield
    finally:
        with suppress(ValueError):  # `torch.compiler.reset` removes all callbacks.
            handler.remove_start_callback(callback)


def never_compile(code: CodeType) -> None:
    """Have dynamo leave this function's own frames alone. It still compiles what they call."""
    import_module("torch._dynamo.eval_frame").skip_code(code)


def place_of_module_call() -> tuple[ModuleType, str]:
    """Dynamo goes straight to a module's ``forward`` if its ``__call__`` is the function in this variable."""
    return import_module("torch._dynamo.variables.nn_module"), "unpatched_nn_module_call"
