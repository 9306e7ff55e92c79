"""Follows non-finite values from op to op, to trace a bad loss, gradient or buffer back to where it began.

A non-finite result inherits the ``FirstNonFinite`` records of its inputs. A finite result inherits none, so a NaN that
is masked away is forgotten. A -Inf that the code writes on purpose is *intended*, and the op that turns it into NaN is
reported instead.
"""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from torch import Tensor

from lightning_nanwatch.compat.tensors import storage_key
from lightning_nanwatch.replay.patterns import describe, explain, is_softmax
from lightning_nanwatch.replay.replay_mode import Op
from lightning_nanwatch.replay.sites import Site, Sites
from lightning_nanwatch.utils.tensors import dense, is_mask, nonfinite_kind

_FILLS = re.compile(r"full|fill|where|scalar_tensor|lift_fresh|scatter|index_put|pad")
_NEVER_MASKED = re.compile(r"mm$|convolution|norm")  # These ops never receive an intended infinity.
_FRIENDLY = {"addmm": "linear", "mm": "matmul", "bmm": "matmul", "lift_fresh": "a constant"}
_MOST_TRACED = 8


@dataclass(frozen=True)
class FirstNonFinite:
    """The place where a non-finite value first appeared.

    ``kind`` is ``op``, ``intended``, ``input``, ``buffer`` or ``attribute``. For the last three, ``name`` is a path.
    """

    order: int
    kind: str
    name: str
    value: str = "NaN"
    site: Site = Site()  # noqa: RUF009
    backward: bool = False
    inputs: str = ""
    pattern: tuple[str, str] | None = None
    rows: tuple[int, ...] = ()  # The bad positions in the batch, if the result seems to have one row for each sample.
    foreign: bool = False  # Whether the op received the value from Python or NumPy, and did not compute it.

    @property
    def place(self) -> tuple[str, str | None, bool]:
        return self.name, self.site.source, self.backward


def op_name(op: Op) -> str:
    if op.backward_of is not None:
        return op_of_node(op.backward_of)
    name = op.name.strip("_").removeprefix("native_").removeprefix("cudnn_").removesuffix("_forward")
    return _FRIENDLY.get(name, name)


def op_of_node(node_name: str) -> str:
    """The op that a node of autograd's differentiates.

    >>> op_of_node("LogSoftmaxBackward0")
    'log_softmax'
    """
    words = re.sub(r"Backward\d*$", "", node_name.rpartition(":")[2])
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", words).lower()
    return _FRIENDLY.get(name, name)


class Tracer:
    def __init__(self, sites: Sites, batch_size: int, also: Iterable[Callable[[Op, Site], None]]) -> None:
        self._sites = sites
        self._size = batch_size
        self._by_storage: dict[int | None, tuple[FirstNonFinite, ...]] = {}
        self._forward_sites: dict[int, Site] = {}
        self._order = 0
        self._also = list(also)  # These get each op with its site.
        self.modules: dict[str, None] = {}  # The modules, in the order in which they first ran.

    def seed(self, kind: str, path: str, tensor: Tensor) -> None:
        """Note a tensor that is not finite before the step begins."""
        if not (value := nonfinite_kind(tensor)):
            return
        mask = value == "-Inf" and (kind != "input" or is_mask(tensor))
        if not mask:  # An untracked -Inf counts as intended.
            self._by_storage[storage_key(tensor)] = (FirstNonFinite(0, kind, path, value),)

    def trace(self, tensors: Iterable[Tensor]) -> list[FirstNonFinite]:
        """Where these tensors' bad values began, earliest first. Intended ones count only if there are no others."""
        found = {each for tensor in tensors for each in self._by_storage.get(storage_key(tensor), ())}
        found = {each for each in found if each.kind != "intended"} or found
        return sorted(found, key=lambda each: (each.order, each.name))[:_MOST_TRACED]

    def observe(self, op: Op) -> None:
        self._order += 1
        site = None
        if op.backward_of is None:
            site = self._sites.here()
            self._forward_sites.setdefault(op.node, site)
            if site.module:
                self.modules[site.module] = None
        for observe in self._also:
            observe(op, site or self._forward_sites.get(op.node, Site()))
        bad = {storage_key(tensor): (tensor, value) for tensor in op.outputs if (value := nonfinite_kind(tensor))}
        nonfinite = self._inherit(op, site, *min(bad.values(), key=lambda each: each[1] != "NaN")) if bad else ()
        shared = set(map(storage_key, op.sources))
        for key in map(storage_key, op.outputs):
            if key in bad:
                self._by_storage[key] = nonfinite
            elif not op.in_place and key not in shared:  # Otherwise the rest of its storage may still be bad.
                self._by_storage.pop(key, None)

    def _inherit(self, op: Op, site: Site | None, output: Tensor, value: str) -> tuple[FirstNonFinite, ...]:
        bad = [
            (source, kind) for source, was in zip(op.sources, op.inputs, strict=True) if (kind := nonfinite_kind(was))
        ]
        kinds = {kind for _, kind in bad}
        inherited = self.trace(source for source, _ in bad)
        made_nan = value == "NaN" and "NaN" not in kinds
        masked_row = made_nan and kinds == {"-Inf"} and is_softmax(op.name)
        misused = made_nan and not _NEVER_MASKED.search(op.name)
        if inherited and not masked_row and not (inherited[0].kind == "intended" and misused):
            return tuple(inherited)
        is_filled = value == "-Inf" and bool(_FILLS.search(op.name))
        intended = not made_nan and (kinds == {"-Inf"} or is_filled)
        untraced = bool(bad) and not (inherited or made_nan)
        foreign = untraced or op.name == "lift_fresh" or not all(map(math.isfinite, op.scalars))
        return (replace(self._record(op, site or self._backward_site(op), output, value, intended), foreign=foreign),)

    def _backward_site(self, op: Op) -> Site:
        """The site of the matching forward op, or of the user's own hook or ``backward`` if one is running."""
        forward = self._forward_sites.get(op.node, Site())
        here = self._sites.here()
        return Site(here.module or forward.module, here.file, here.line, forward.in_model) if here.file else forward

    def _record(self, op: Op, site: Site, output: Tensor, value: str, intended: bool) -> FirstNonFinite:
        name = op_name(op)
        values = dense(output)
        rows = []
        if self._size > 1 and values.ndim and len(values) % self._size == 0:
            rows = (~values.isfinite()).reshape(self._size, -1).any(1).nonzero().flatten().tolist()
        return FirstNonFinite(
            self._order,
            "intended" if intended else "op",
            name,
            value,
            site,
            backward=op.backward_of is not None,
            inputs="; ".join(describe(tensor) for tensor in op.inputs[:3]),
            pattern=explain(op, name),
            rows=tuple(rows),
        )
