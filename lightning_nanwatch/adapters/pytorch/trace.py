"""What a script's backward pass shows once it has failed."""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from lightning_nanwatch.adapters.pytorch.calls import Call
from lightning_nanwatch.adapters.pytorch.data import Fetch, plain_tensors
from lightning_nanwatch.adapters.pytorch.graph import Gradient, Graph, Op
from lightning_nanwatch.adapters.pytorch.matching import rows_in_batch
from lightning_nanwatch.adapters.pytorch.rerun import Rerun, Seed
from lightning_nanwatch.capture.step import MicroBatch, OutsideModel
from lightning_nanwatch.utils.batches import batch_size
from lightning_nanwatch.utils.tensors import nonfinite_kind


def inputs_of(calls: list[Call]) -> Any:
    """The calls' arguments as one batch."""
    return calls[0].inputs if len(calls) == 1 else [each.inputs for each in calls] or None


@dataclass(eq=False)
class PassTrace:
    """See ``Trace``.

    Args:
        unused: These calls were made for the same micro-batch, and the backward pass has not reached them.
        candidates: If the loader's batch is not known, it may be one of these.
        scale: A ``GradScaler`` has multiplied the gradients by this.
    """

    model: nn.Module
    graph: Graph
    unused: list[Call]
    candidates: list[Fetch]
    line: tuple[str, int] | None = None
    scale: Tensor | float = 1.0

    def tensors(self) -> list[Tensor]:
        inputs = [tensor for call in (*self.graph.calls, *self.unused) for tensor, _ in call.versions]
        return [*inputs, *self.graph.tensors(), *(tensor for each in self.candidates for tensor in each.tensors)]

    def _suspects(self) -> list[Call]:
        """The first call that gave a non-finite output, or else all that the backward pass went through."""
        failed = next((each for each in (*self.graph.calls, *self.unused) if each.has_failed()), None)
        return [failed] if failed else self.graph.calls or self.unused

    def _inputs(self) -> list[Tensor]:
        return plain_tensors([each.inputs for each in self._suspects()])

    def find_batch(self, micro: MicroBatch) -> None:
        candidates = self.candidates
        self.candidates = []
        for fetch in candidates:
            size = batch_size(fetch.batch, len(fetch.indices))
            if rows_in_batch(fetch.tensors, size, self._inputs()) and (loader := fetch.reading.loader()) is not None:
                micro.batch = fetch.batch
                micro.size = size
                micro.versions = []
                micro.loaders = {"": loader}
                micro.drawn = {"": fetch.indices} if fetch.indices else {}
                micro.batch_idx = fetch.number - 1
                micro.is_of_model = False
                return

    def positions(self, micro: MicroBatch, rows: list[int]) -> tuple[list[int], bool]:
        if micro.is_of_model or micro.size == 1:
            return (rows, True) if micro.is_of_model else ([0] * bool(rows), True)
        found = rows_in_batch(plain_tensors(micro.batch), micro.size, self._inputs()) if rows else None
        size = self._size(micro)
        if found is not None and len(found) == size:
            return sorted({found[row] for row in rows}), True
        return (rows if size == micro.size else []), False

    def _size(self, micro: MicroBatch) -> int:
        """How many rows the model's inputs have."""
        calls = self._suspects()
        return batch_size(calls[0].inputs, None if micro.is_of_model else micro.size) if calls else 0

    def outside_model(self, micro: MicroBatch) -> OutsideModel | None:
        graph = self.graph
        if any(each.has_failed() for each in graph.calls):
            return None
        is_loss_bad = micro.loss is not None and nonfinite_kind(micro.loss) is not None
        in_forward = self._first_in_forward() if is_loss_bad else None
        in_backward = next((op for op in sorted(graph.ops, key=lambda op: -op.number) if op.spoils_gradient()), None)
        op, result = in_forward or (in_backward, None)
        is_proven = result is not None or (in_backward is not None and not is_loss_bad)
        if not is_proven and (graph.has_side_exit or not (is_loss_bad or op)):
            return None
        earlier = [each for each in graph.calls if op is None or each.nodes.stop <= op.number]
        later = [each for each in graph.calls if each not in earlier]
        lines = [earlier[-1].line if earlier else None, later[0].line if later else self.line]
        gradients = [each for call in earlier for each in graph.gradients.get(call, {}).values()]
        size = self._size(micro)
        rows = next(filter(None, (each.bad_rows(size) for each in gradients)), [0] * (size == 1))
        name = None if op is None else op.name
        operands = [] if op is None else op.operands
        return OutsideModel(name, not is_loss_bad, operands, result, list(filter(None, lines)), rows)

    def _first_in_forward(self) -> tuple[Op, Tensor | None] | None:
        """The first op that got a non-finite value, or that gave one. In that case its result comes with it."""
        for op in sorted(self.graph.ops, key=lambda op: op.number):
            if any(nonfinite_kind(each) in ("NaN", "Inf") for each in op.operands):
                return op, None
            result = op.result()
            kind = None if result is None else nonfinite_kind(result)
            if kind is not None and (kind != "-Inf" or "softmax" not in op.name):
                return op, (result if op.operands or op.name in ("exp", "sqrt", "rsqrt", "reciprocal") else None)
        return None

    def as_rerun(self, micro: MicroBatch) -> MicroBatch:
        calls = self._suspects()
        names = {id(layer): name for name, layer in self.model.named_modules()}
        rerun = replace(micro, batch=None, drawn={}, loaders={}, trace=None, is_of_model=True)
        if not calls or any(each.inputs is None or id(each.module()) not in names for each in calls):
            return rerun
        reruns = [
            Rerun(names[id(each.module())], each.random, each.autocast, self._seeds(each), each.target.moves_inputs)
            for each in calls
        ]
        is_exact = all(seed.values is not None for each in reruns for seed in each.seeds.values())
        rerun.doubt = None
        if not calls[0].has_failed() and (self.graph.has_side_exit or not is_exact):
            rerun.doubt = "the gradient that the script's loss gave to the model could not be kept"
        if any(each.target.is_compiled for each in calls):
            rerun.doubt = "the rerun is not compiled, and the step was"
        rerun.batch = inputs_of(calls)
        rerun.arguments = tuple(reruns)
        rerun.size = self._size(micro)
        rerun.random = calls[0].random
        rerun.versions = [each for call in calls for each in call.versions]
        return rerun

    def _seeds(self, call: Call) -> dict[str, Seed]:
        return {path: self._seed(each) for path, each in self.graph.gradients.get(call, {}).items()}

    def _seed(self, gradient: Gradient) -> Seed:
        values = gradient.values.cpu()
        values = (values if values.element_size() > 2 else values.float()) / float(self.scale)
        finite = values[values.isfinite()]
        share = len(finite) / max(values.numel(), 1)
        spread = float(finite.norm()) / math.sqrt(max(gradient.size * share, 1)) or 1 / max(gradient.size, 1)
        return Seed(values if gradient.is_whole and share == 1 else None, spread)
