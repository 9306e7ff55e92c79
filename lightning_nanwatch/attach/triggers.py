"""The few calls that show that a process may train. Until one is made, the rest of the pack is not even imported.

A launcher, a loader's worker and a process that only predicts therefore stay as they are.
"""

import random
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader, get_worker_info

from lightning_nanwatch.adapters.pytorch import turns
from lightning_nanwatch.attach.request import Request
from lightning_nanwatch.compat.distributed import SPAWNED
from lightning_nanwatch.compat.loaders import MAKE_ITERATOR

if TYPE_CHECKING:
    from lightning_nanwatch.attach.attachment import Attachment


class Triggers(ExitStack):
    """Closing it ends the watch, and removes every wrap."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self._request = request
        self._attachment: Attachment | None = None
        self._has_failed = False
        turns.listeners.append(self._give_way)
        self.callback(turns.listeners.remove, self._give_way)
        self._wrap(Optimizer, "__init__", self._new_optimizer)
        self._wrap(DataLoader, MAKE_ITERATOR, self._new_iterator)
        self._wrap(nn.Module, "load_state_dict", self._load)
        self._wrap(nn.DataParallel, "forward", self._scatter)
        self._wrap(import_module("torch.multiprocessing.spawn"), SPAWNED, self._spawned)
        if dist.is_available():
            self._wrap(DistributedDataParallel, "__init__", self._new_ddp)
            for module in (dist, dist.distributed_c10d, import_module("torch.distributed.device_mesh")):
                if hasattr(module, "init_process_group"):
                    self._wrap(module, "init_process_group", self._rendezvous)

    def _wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return original(*args, **kwargs)
            return around(original, *args, **kwargs)

        self.callback(setattr, owner, name, original)
        setattr(owner, name, wrapper)

    def _attached(self) -> "Attachment | None":
        if turns.is_taken() or get_worker_info() is not None:
            return None
        if self._attachment is None and not self._has_failed:
            self._has_failed = True  # Until it has worked. What is imported here may pull a trigger itself.
            state = random.getstate()
            try:
                attachment = import_module("lightning_nanwatch.attach.attachment").Attachment(self._request)
                self.callback(attachment.close)
                self._attachment = attachment
            except Exception as error:
                sys.stderr.write(f"NanWatch cannot watch this process ({type(error).__name__}: {error}).\n")
            random.setstate(state)
        return self._attachment

    def _give_way(self, is_shared: bool) -> None:
        self._request.note("done")
        if self._attachment is not None:
            self._attachment.give_way(is_shared)

    def _new_optimizer(self, original: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if (attachment := self._attached()) is not None:
            attachment.note_optimizer(optimizer)

    def _new_iterator(self, original: Callable[[DataLoader], Any], loader: DataLoader) -> Any:
        was_attached = self._attachment is not None
        attachment = self._attached()
        if attachment is not None:
            attachment.follow_libraries()
        return (
            original(loader) if was_attached or attachment is None else attachment.data.make_iterator(original, loader)
        )

    def _new_ddp(self, original: Callable[..., None], ddp: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        original(ddp, *args, **kwargs)
        if (attachment := self._attached()) is not None:
            attachment.note_ddp(ddp)

    def _rendezvous(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (attachment := self._attached()) is None:
            return original(*args, **kwargs)
        return attachment.rendezvous(original, *args, **kwargs)

    def _load(self, original: Callable[..., Any], module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            result = original(module, state_dict, *args, **kwargs)
        except RuntimeError as error:
            if (attachment := self._attached()) is not None:
                attachment.mistakes.note_load(module, state_dict, error)
            raise
        is_suspect = bool(getattr(result, "missing_keys", None) and result.unexpected_keys)
        if (attachment := self._attached() if is_suspect else self._attachment) is not None:
            attachment.mistakes.note_load(module, state_dict if is_suspect else {}, None)
        return result

    def _scatter(self, original: Callable[..., Any], wrapper: nn.DataParallel, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(wrapper, *args, **kwargs)
        except Exception as error:
            if (attachment := self._attached()) is not None:
                attachment.mistakes.note_scatter(wrapper, args, kwargs, error)
            raise

    def _spawned(self, original: Callable[..., None], function: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A child of ``mp.spawn`` passes its exception to no hook, and a forked one runs no exit handler."""

        def run(*arguments: Any) -> None:
            try:
                function(*arguments)
            except BaseException as error:
                self.end_process(error)
                raise
            self.end_process(None)

        original(run, *args, **kwargs)

    def end_process(self, error: BaseException | None) -> None:
        if self._attachment is not None:
            self._attachment.end_process(error)
