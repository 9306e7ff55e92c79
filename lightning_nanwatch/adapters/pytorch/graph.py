"""The part of a backward pass that lies outside the calls of the model, which is mostly the script's own loss.

That code cannot be rerun. So what autograd has saved for it, and the gradients that pass through it, are kept until the
step has been judged. Only small tensors are kept whole. Nothing waits for the device until a step has failed.
"""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_nanwatch.adapters.pytorch.calls import Call
from lightning_nanwatch.compat.autograd import number_of, saved_for_backward
from lightning_nanwatch.records.internal_errors import Tolerance
from lightning_nanwatch.replay.tracer import op_of_node
from lightning_nanwatch.utils.tensors import dense, has_values, is_plain, nonfinite_kind
from lightning_nanwatch.utils.untraced import untraced

_SMALL = 1 << 20  # In bytes.
_MOST_BYTES = 16 << 20
_MOST_OPS = 128  # Only this many ops are followed, beginning with those nearest to the loss.
#: These ops pass gradients on as they are, or only rearrange or scale them, and save nothing.
_PASSES_ON = re.compile(
    r"((Unsafe)?View|ReshapeAlias|Slice|Select|Transpose|T|Permute|Squeeze|Unsqueeze|Clone|Alias|Expand|Split(WithSizes)?"
    r"|Unbind|Cat|Stack|Add|Sub|Neg|Sum|Mean|.DDPSink)Backward\d*"
)


class Gradient(NamedTuple):
    values: Tensor
    is_whole: bool  # Otherwise it was too large to keep, and these are the norms of its rows.
    size: int

    @classmethod
    def of(cls, gradient: Tensor, may_keep: bool) -> "Gradient":
        values = dense(gradient)
        if values.ndim < 2 or (may_keep and values.nbytes <= _SMALL):
            return cls(values, True, values.numel())
        dtype = torch.float32 if values.element_size() == 2 else None
        return cls(
            torch.linalg.vector_norm(values, dim=tuple(range(1, values.ndim)), dtype=dtype), False, values.numel()
        )

    def bad_rows(self, rows: int) -> list[int]:
        """The rows that are not finite, if there are some others and the first axis is that of so many samples."""
        if rows < 1 or not self.values.ndim or not self.values.numel() or len(self.values) % rows:
            return []
        found = (~self.values.isfinite()).reshape(rows, -1).any(1).nonzero().flatten().tolist()
        return found if len(found) < rows else []


@dataclass(eq=False)
class Op:
    node_name: str
    number: int
    saved: dict[str, Any]
    received: list[Gradient] = field(default_factory=list)
    passed_on: list[Gradient] = field(default_factory=list)

    @property
    def name(self) -> str:
        return "a compiled function" if self.node_name.startswith("CompiledFunction") else op_of_node(self.node_name)

    @property
    def operands(self) -> list[Tensor]:
        named = [(name != "self", each) for name, each in self.saved.items() if not name.startswith("result")]
        return [each for _, each in sorted(named, key=lambda each: each[0]) if isinstance(each, Tensor)]

    def result(self) -> Tensor | None:
        """What the op gave, as it was saved or as its saved arguments give it again."""
        if isinstance(saved := self.saved.get("result"), Tensor):
            return saved
        with suppress(Exception):  # Few ops save all of their arguments.
            arguments = {name: each for name, each in self.saved.items() if not name.startswith("self_")}
            result = getattr(torch.ops.aten, self.name)(**arguments)
            return result if isinstance(result, Tensor) else None
        return None

    def spoils_gradient(self) -> bool:
        return _any_bad(self.passed_on) and not _any_bad(self.received)


def _any_bad(gradients: list[Gradient]) -> bool:
    return any(nonfinite_kind(each.values) for each in gradients)


class Graph:
    """Walks from the roots of a backward pass to the calls of the model, and on from their inputs."""

    def __init__(self, roots: list[Tensor], calls: list[Call]) -> None:
        self.calls: list[Call] = []
        self.leaves: list[Tensor] = [each for each in roots if each.grad_fn is None]
        self.ops: list[Op] = []
        #: These have reached the outputs of each call, by their paths.
        self.gradients: dict[Call, dict[str, Gradient]] = {}
        self.has_side_exit = False  # The loss uses a value from within a call that is none of its outputs.
        self._nodes: list[Any] = []
        self._exits: list[tuple[Any, int, Call, str]] = []
        self._room = _MOST_BYTES
        self._walk(deque((each.grad_fn, each.output_nr) for each in roots), calls)
        self.calls.sort(key=lambda each: each.nodes.start)

    def _walk(self, edges: deque[tuple[Any, int]], calls: list[Call]) -> None:
        seen = set()
        while edges:
            node, slot = edges.popleft()
            if node is None:
                continue
            number = number_of(node)
            if call := next((each for each in calls if number in each.nodes), None):
                edges += self._enter(call, node, number, slot)
            elif node not in seen:
                seen.add(node)
                edges += node.next_functions
                if hasattr(node, "variable"):
                    self.leaves.append(node.variable)
                elif len(self._nodes) < _MOST_OPS and not _PASSES_ON.fullmatch(node.name()):
                    self._nodes.append(node)

    def _enter(self, call: Call, node: Any, number: int, slot: int) -> list[tuple[Any, int]]:
        if (path := call.outputs.get((number, slot))) is None:
            self.has_side_exit = True
        elif not any(call is each and path == its_path for _, _, each, its_path in self._exits):
            self._exits.append((node, slot, call, path))
        if call in self.calls:
            return []
        self.calls.append(call)
        return [] if (upstream := call.upstream()) is None else upstream.nodes

    def tap(self, hooks: ExitStack, noting: Tolerance) -> None:
        """Follow the coming backward pass until ``hooks`` is closed. This lets go of the graph."""
        for node in self._nodes:
            self.ops.append(op := Op(node.name(), number_of(node), self._small_ones(node)))
            hooks.enter_context(node.register_hook(untraced(partial(self._note_op, noting, op))))
        for node, slot, call, path in self._exits:
            hooks.enter_context(node.register_prehook(untraced(partial(self._note_exit, noting, slot, call, path))))
        self._nodes = []
        self._exits = []
        self.leaves = []

    def _small_ones(self, node: Any) -> dict[str, Any]:
        kept: dict[str, Any] = {}
        with suppress(RuntimeError):  # The backward pass will raise this again, as it does without us.
            for name, value in saved_for_backward(node).items():
                if isinstance(value, Tensor) and is_plain(value) and value.nbytes <= min(_SMALL, self._room):
                    self._room -= value.nbytes
                    kept[name] = value.detach()
                elif isinstance(value, (int, float)):
                    kept[name] = value
        return kept

    def _kept(self, gradients: tuple[Tensor | None, ...]) -> list[Gradient]:
        kept = [Gradient.of(each, self._room > 0) for each in gradients if each is not None and has_values(each)]
        self._room -= sum([each.values.nbytes for each in kept])
        return kept

    def _note_op(self, noting: Tolerance, op: Op, passed_on: tuple[Any, ...], received: tuple[Any, ...]) -> None:
        with noting:
            op.received = self._kept(received)
            op.passed_on = self._kept(passed_on)

    def _note_exit(self, noting: Tolerance, slot: int, call: Call, path: str, gradients: tuple[Any, ...]) -> None:
        with noting:
            for gradient in self._kept(gradients[slot : slot + 1]):
                self.gradients.setdefault(call, {})[path] = gradient

    def tensors(self) -> Iterator[Tensor]:
        for op in self.ops:
            yield from (each for each in op.saved.values() if isinstance(each, Tensor))
            yield from (each.values for each in (*op.received, *op.passed_on))
        yield from (each.values for of_call in self.gradients.values() for each in of_call.values())
