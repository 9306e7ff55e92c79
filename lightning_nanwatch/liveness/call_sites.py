"""Reads from the Python stack what a collective is for, and which lines of the user's code led to it."""

import sys
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from traceback import walk_stack
from types import CodeType, FrameType

from torch import Tensor, nn

from lightning_nanwatch.comm import transfers
from lightning_nanwatch.comm.exchange import Exchange
from lightning_nanwatch.compat.fsdp import UNIT_FILE
from lightning_nanwatch.compat.metrics import gathers_states
from lightning_nanwatch.compat.modules import CALL, SYNC_BATCH_NORM_FILE
from lightning_nanwatch.liveness.calls import Call
from lightning_nanwatch.records.purpose import Purpose
from lightning_nanwatch.records.user_code import FRAMEWORK, distance
from lightning_nanwatch.utils.fingerprint import text_hash
from lightning_nanwatch.utils.frames import variables_of

_MOST_LINES = 3
_OF_OBJECTS = ("all_gather_object", "gather_object", "scatter_object_list", "broadcast_object_list")
_MODULE_CALL = getattr(nn.Module, CALL).__code__
_SAME_LAYERS = "every rank must run the same layers in the same order, so take this call out of its branch"
_EXCHANGE = Purpose("NanWatch's comparison after the backward pass", is_routine=True)
_END = "end"
_USER = "user"
_MODULE = "module"
_OBJECTS = "objects"
_LINK_TEST = "link test"

PurposeReader = Callable[[CodeType], Callable[[FrameType], Purpose] | None]


class CallSites:
    """What each function is to us is worked out once, so that a walk up the stack takes a few microseconds."""

    def __init__(
        self, purpose_reader: PurposeReader | None, model: nn.Module | None = None, entries: Container[CodeType] = ()
    ) -> None:
        self._purpose_reader = purpose_reader
        self._model = model
        self._entries = entries
        # The key is the id of the code, because a code object's own hash goes through all of its contents.
        self._roles: dict[int, tuple[CodeType, Callable[[FrameType], Purpose] | str | None]] = {}
        self._names: dict[int, str] = {}
        #: This has the line at which each key was first logged, since it may be synced only at the epoch's end.
        self.logged_at: dict[str, tuple[str, int] | None] = {}

    def call(self, op: str, tensors: Sequence[Tensor] = (), purpose: Purpose | None = None) -> Call:
        """Describe the coming collective. A ``purpose`` is given for those that torch makes in C++."""
        is_in_cpp = purpose is not None
        feature = None
        is_users = self._model is not None  # Only a loop's calls are compared by their variables.
        labels: list[str] = []
        lines: list[tuple[str, int]] = []
        strings: dict[str, int] = {}
        variables: list[str] = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and len(lines) < _MOST_LINES:
            if (known := self._roles.get(id(frame.f_code))) is None:
                known = self._roles[id(frame.f_code)] = frame.f_code, self._role(frame.f_code)
            code, role = known
            if role is _END:
                break
            if role is _USER:
                lines.append((code.co_filename, frame.f_lineno))
                if purpose is None and is_users:
                    held = variables_of(frame)
                    strings = _strings(held) | strings
                    variables += [name for name, value in held.items() if tensors and value is tensors[0]]
            elif role is _LINK_TEST:
                is_users = False
            elif role is _OBJECTS:
                op = code.co_name
                tensors = ()  # The sizes of pickled objects may differ.
            elif role is _MODULE and purpose is None and len(labels) < 2:
                labels += [f"in {name}"] if (name := self._name(frame.f_locals["self"])) else []
            elif callable(role):
                found = role(frame)
                if found.is_routine:
                    return _routine_call(op, found)
                if purpose is not None and found.key is not None:  # A metric is being computed because it was logged.
                    purpose = replace(found, subject=f"{purpose.subject}, under {found.subject}")
                if feature is None and found.is_feature:
                    feature = found
                purpose = purpose or found
            frame = frame.f_back
        if purpose is not None and purpose.key and (line := self.logged_at.get(purpose.key)) and line not in lines:
            lines.insert(0, line)
        size = f"{str(tensors[0].dtype)[6:]}[{sum([each.numel() for each in tensors])}]" if tensors else ""
        return Call(
            op, size, purpose, feature, tuple(lines), ", ".join(labels[:2]), is_in_cpp, strings, tuple(variables)
        )

    def _role(self, code: CodeType) -> Callable[[FrameType], Purpose] | str | None:
        file = Path(code.co_filename).as_posix()
        name = code.co_name
        if code in self._entries:
            return _END
        if name in _OF_OBJECTS and file.endswith("distributed_c10d.py"):
            return _OBJECTS
        if code is _MODULE_CALL:
            return _MODULE
        if code is Exchange.send.__code__:
            return lambda _: _EXCHANGE
        if code.co_filename == transfers.__file__:
            return _LINK_TEST
        if gathers_states(code):
            return self._metric
        if file.endswith(UNIT_FILE) and name in ("unshard", "post_backward"):
            return self._fsdp
        if file.endswith((SYNC_BATCH_NORM_FILE, "batchnorm/synced_statistics.py")):
            return self._batch_norm
        if distance(code.co_filename) < FRAMEWORK:
            return _USER
        return None if self._purpose_reader is None else self._purpose_reader(code)

    def _name(self, module: object) -> str:
        if self._model is None:
            return ""
        if id(module) not in self._names:
            self._names = {id(module): ""} | {id(layer): name for name, layer in self._model.named_modules()}
        return self._names[id(module)]

    def _metric(self, frame: FrameType) -> Purpose:
        metric = frame.f_locals["self"]
        states = frame.f_locals.get("input_dict", {})
        gathers = (each for each, _ in walk_stack(sys._getframe()) if each.f_code.co_name == "gather_all_tensors")
        sent = next((each.f_locals.get("result") for each in gathers), None)
        parts = ((name, part) for name, state in states.items() for part in (state if type(state) is list else [state]))
        state = next((f", state {name!r}" for name, part in parts if part is sent), "")
        name = " ".join(filter(None, [type(metric).__name__, self._name(metric)]))
        remedy = "compute the same metrics in the same order on every rank, or make this one with sync_on_compute=False"
        return Purpose(f"the metric {name}{state}", remedy)

    def _fsdp(self, frame: FrameType) -> Purpose:
        module = self._name(frame.f_locals["self"].modules[0]) or "the model"
        what = "parameters" if frame.f_code.co_name == "unshard" else "gradients"
        return Purpose(
            f"FSDP's {what} of {module}", f"{_SAME_LAYERS}. Even to draw a sample, call the model on every rank"
        )

    def _batch_norm(self, frame: FrameType) -> Purpose:
        outer = takewhile(lambda each: each.f_code.co_name != "backward", (each for each, _ in walk_stack(frame)))
        layer = next((each.f_locals["self"] for each in outer if each.f_code is _MODULE_CALL), None)
        if layer is None:
            return Purpose("the backward pass of a synced BatchNorm", _SAME_LAYERS)
        return Purpose(f"the synced BatchNorm {self._name(layer)}".rstrip(), f"{_SAME_LAYERS}, or leave it unsynced")


@lru_cache(maxsize=64)
def _routine_call(op: str, purpose: Purpose) -> Call:
    return Call(op, purpose=purpose)


def _strings(variables: dict[str, object]) -> dict[str, int]:
    """Only hashes are kept, since a string may be a secret."""
    return {name: text_hash(each[:256]) for name, each in variables.items() if type(each) is str and name[:2] != "__"}
