"""The device itself, on torch's PrivateUse1 dispatch key. Each op runs the CPU's kernel on the same bytes."""

import ctypes
import threading
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "standin"
aten = torch.ops.aten


@dataclass
class State:
    host_syncs: int = 0
    is_broken: bool = False
    ops_since_broken: list = field(default_factory=list)
    generator: torch.Generator = field(default_factory=torch.Generator)
    #: A host sync waits for this. It is clear while a collective that will never finish is queued.
    is_idle: threading.Event = field(default_factory=threading.Event)


state = State()
state.is_idle.set()


class Module(backend_registration._DummyBackendModule):
    manual_seed_all = staticmethod(state.generator.manual_seed)
    get_rng_state = staticmethod(lambda device=None: state.generator.get_state())
    set_rng_state = staticmethod(lambda values, device=None: state.generator.set_state(values))
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])
    set_device = staticmethod(lambda device: None)
    device = staticmethod(nullcontext)


backend_registration._setup_privateuseone_for_python_backend(NAME, Module())
DEVICE, HOST = torch.device(NAME, 0), torch.device("cpu")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def as_device(tensor):
    """A view of a host tensor that claims to be on the device, made by editing the device type in a DLPack header."""
    if not tensor.is_cpu:
        return tensor
    if tensor.numel():
        length, offset = tensor.untyped_storage().nbytes() // tensor.element_size(), tensor.storage_offset()
        block = tensor.detach().as_strided([length], [1], 0)
    else:
        block, offset = tensor.new_empty(1), 0
    capsule = torch._C._to_dlpack(block)
    ctypes.c_int32.from_address(_address(capsule, b"dltensor") + 8).value = 12  # This is kDLExtDev.
    return aten.as_strided.default.redispatch(
        _CPU_KERNEL, torch._C._from_dlpack(capsule), tensor.shape, tensor.stride(), offset
    )


def as_host(tensor):
    """The reverse view, which is valid only while ``tensor`` lives."""
    if tensor.device.type != NAME:
        return tensor
    view = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=HOST)
    if tensor.numel():
        memory = tensor.untyped_storage()
        shared = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), HOST, memory.nbytes())
        view.set_(shared, tensor.storage_offset(), tensor.shape, tensor.stride())
    return view


def _take_over(tensor, host_tensor):
    new = as_device(host_tensor)
    layout = (new.untyped_storage(), new.storage_offset(), new.shape, new.stride())
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, *layout)


def host_sync():
    state.host_syncs += 1
    state.is_idle.wait()


def _fail_if_broken(name):
    if state.is_broken:
        state.ops_since_broken.append(name)
        raise RuntimeError("CUDA error: device-side assert triggered")


def _needs_values(name, tensors):
    by_mask = name == "index" and any(each.dtype == torch.bool for each in tensors[1:])
    return by_mask or name in ("_local_scalar_dense", "equal", "nonzero", "masked_select") or "unique" in name


def _for_the_host(op, args, kwargs, views, first):
    args, kwargs = tree_map_only(Tensor, lambda each: views[id(each)], (list(args), kwargs))
    if not torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        for index, (value, declared) in enumerate(zip(args, op._schema.arguments, strict=False)):
            if isinstance(value, (int, float)) and str(declared.type) == "Tensor":  # Dispatch has unwrapped it.
                args[index] = torch.tensor(value, dtype=torch.result_type(first, value), device=HOST)
    if "device" in kwargs:
        kwargs["device"] = HOST
    if any(each.name == "generator" for each in op._schema.arguments):
        kwargs["generator"] = kwargs.get("generator") or state.generator
    return args, kwargs


def run_op(op, *args, **kwargs):
    name = op.overloadpacket.__name__
    if op.is_view or name == "set_":
        return op.redispatch(_CPU_KERNEL, *args, **kwargs)
    _fail_if_broken(name)
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    if "index" not in name and any(each.is_cpu and (each.ndim or name in ("cat", "stack")) for each in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {DEVICE} and cpu in {op}")
    if _needs_values(name, tensors):
        host_sync()
    views = {id(each): as_host(each) for each in tensors}
    args, kwargs = _for_the_host(op, args, kwargs, views, tensors and tensors[0])
    try:
        result = op(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        state.is_broken = "out of bounds" in str(error) or "out of range in" in str(error)
        _fail_if_broken(name)
        raise
    for tensor in tensors:
        if tensor.shape != views[id(tensor)].shape:  # The op has resized its `out`.
            _take_over(tensor, views[id(tensor)])
    given = {id(views[id(each)]): each for each in tensors}
    return tree_map_only(Tensor, lambda each: given[id(each)] if id(each) in given else as_device(each), result)


def _copy(source, target, non_blocking=False):
    _fail_if_broken("copy")
    if source.device != target.device and not non_blocking:
        host_sync()
    as_host(target).copy_(as_host(source))
    return target


def _resize(tensor, size, memory_format=None):
    if tuple(size) != tensor.shape:
        _take_over(tensor, as_host(tensor).clone().resize_(size))
    return tensor


def _autocast_linear(*args):
    dtype = torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        return aten.linear(*tree_map_only(Tensor, lambda each: each.to(dtype), args))


_every_op, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_every_op.fallback(run_op, "PrivateUse1")
_every_op.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
library.impl("linear", _autocast_linear, "AutocastPrivateUse1")
library.impl("_copy_from", _copy, "PrivateUse1")
library.impl("resize_", _resize, "PrivateUse1")
# torch would take these apart into ops that have no CPU kernel, or into one op for each tensor.
for _op in (aten.convolution.default, aten.convolution_backward.default, aten.native_layer_norm.default):
    library.impl(_op, lambda *args, op=_op: run_op(op, *args), "PrivateUse1")
library.impl(aten._foreach_norm.Scalar, lambda *a, **k: run_op(aten._foreach_norm.Scalar, *a, **k), "PrivateUse1")
