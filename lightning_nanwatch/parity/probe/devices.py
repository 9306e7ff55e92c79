"""Lets a script that expects one GPU for each rank run on the GPUs that there are, or on the CPU."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_nanwatch.compat.modules import PARSE_TO
from lightning_nanwatch.records.user_code import OWN, distance
from lightning_nanwatch.utils.imports import arguments_of, intercept

_NOTHING_TO_DO = ("set_device", "synchronize", "reset_peak_memory_stats")


class Devices(TorchFunctionMode):
    """Maps each device that an op is given.

    Args:
        shown: The script's own code is told that there are this many GPUs, unless it is None.
    """

    def __init__(self, shown: int | None) -> None:
        super().__init__()
        self.gpus = torch.cuda.device_count()
        self._shown = shown

    def install(self) -> None:
        self.__enter__()
        intercept(torch.cuda, "device_count", self._count)
        intercept(torch.serialization, "default_restore_location", self._restore)
        intercept(nn.parallel.DistributedDataParallel, "__init__", self._new_ddp)
        intercept(torch.distributed, "barrier", self._barrier)
        for name in _NOTHING_TO_DO:
            intercept(torch.cuda, name, self._on_device)
        intercept(torch.accelerator, "set_device_index", self._on_device)
        if not self.gpus:
            vars(torch.cuda)["current_device"] = lambda: 0
            intercept(import_module("torch.distributed.device_mesh"), "init_device_mesh", self._new_mesh)

    def place(self, device: Any) -> Any:
        """Any other value is returned as it is."""
        is_named = isinstance(device, (str, torch.device)) and str(device).startswith("cuda")
        if not (is_named or type(device) is int):
            return device
        index = torch.device(device).index if is_named else device
        if not self.gpus:
            return torch.device("cpu")
        return device if index is None or index < self.gpus else torch.device("cuda", index % self.gpus)

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.cuda:
            device = next(iter(args[1:]), kwargs.get("device"))
            return args[0].to(self.place("cuda" if device is None else device))
        if func is Tensor.pin_memory and not self.gpus:
            return args[0]
        if func is Tensor.to or func is PARSE_TO:
            args = [self.place(each) for each in args[:2]] + list(args[2:])
        if "device" in kwargs:
            kwargs = kwargs | {"device": self.place(kwargs["device"])}
        return func(*args, **kwargs)

    def _count(self, original: Callable[[], int]) -> int:
        is_asked_by_script = distance(sys._getframe(2).f_code.co_filename) == OWN
        return self._shown if self._shown is not None and is_asked_by_script else original()

    def _on_device(self, original: Callable[..., None], device: Any = None) -> None:
        if self.gpus:
            original(self.place(device))

    def _restore(self, original: Callable[..., Any], storage: Any, location: str) -> Any:
        return original(storage, str(self.place(location)))

    def _new_ddp(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        given = arguments_of(original, *args, **kwargs)
        ids = [self.place(each) for each in given.get("device_ids") or ()] if self.gpus else []
        output = self.place(given.get("output_device")) if ids else None
        original(**given | {"device_ids": ids or None, "output_device": output})

    def _barrier(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(*args, **{name: value for name, value in kwargs.items() if name != "device_ids"})

    def _new_mesh(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(**arguments_of(original, *args, **kwargs) | {"device_type": "cpu"})
