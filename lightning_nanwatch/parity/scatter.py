"""What ``nn.DataParallel`` would do to a model's inputs, worked out with no GPU.

torch's ``scatter`` descends into tuples, lists and dicts, cuts every tensor in them with ``Tensor.chunk``, and hands
anything else to every device as it is. It then zips the pieces, so the tensor with the fewest decides how many devices
run, and further pieces of the others are dropped. A list's entries are never divided among the devices.

Those rules are exact. Whether a list holds one entry for each sample is inferred from shapes, which can mislead.
For example, a single list of ``(3, T, D)`` batches is taken for a list of images.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_nanwatch.records.incident import listed

_MAX_DEPTH = 32
_REMEDY = 'DDP splits no batch, so use Trainer(strategy="ddp"), as in configs/all_gpus.yaml.'


@dataclass(frozen=True)
class ScatterFinding:
    """One input that would not reach the devices as whole samples.

    ``kind`` is ``unsplittable``, ``cut_sample``, ``copied_whole``, ``unequal_sizes``, ``idle_device`` or
    ``single_sample``. ``message`` is the path, the problem and the remedy together.
    """

    path: str
    kind: str
    problem: str
    remedy: str = _REMEDY

    @property
    def message(self) -> str:
        return f"inputs{self.path} {self.problem}. {self.remedy}"

    def __str__(self) -> str:
        return self.message


def check_scatter(inputs: Any, devices: int | Sequence[int | str | torch.device], dim: int = 0) -> list[ScatterFinding]:
    """Say which inputs ``nn.DataParallel`` would fail on or split wrongly. The list is empty if they split well.

    Args:
        inputs: The tuple of the model's positional arguments, or any nested structure. It is not changed.
        devices: How many devices, or their ids.
        dim: The axis to cut, as given to ``nn.DataParallel``.

    Raises:
        ValueError: If there is no device, or ``inputs`` contains itself.

    Examples:
        >>> check_scatter((torch.zeros(8, 3, 4, 4), torch.zeros(8)), devices=2)
        []
        >>> images, targets = torch.zeros(4, 3, 4, 4), [{"image_id": torch.tensor(7)}]
        >>> [(each.path, each.kind) for each in check_scatter((images, targets), devices=[0, 1])]
        [("[1][0]['image_id']", 'unsplittable')]
    """
    count = len(devices) if isinstance(devices, Sequence) and not isinstance(devices, str) else devices
    if isinstance(count, bool) or not isinstance(count, int) or count < 1:
        raise ValueError(f"`devices` must be a count of at least 1 or a list of device ids, got {devices!r}.")
    return list(_Scatter(inputs, count, dim).findings())


def _parts(node: object) -> list[tuple[Any, Any]]:
    if isinstance(node, (tuple, list)):
        return list(enumerate(node))
    return list(node.items()) if isinstance(node, dict) else []


def _walk(node: object, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Everything that scatter visits, containers before their contents."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"`inputs` contains itself or is nested more than {_MAX_DEPTH} levels deep.")
    yield path, node
    for key, child in _parts(node):
        yield from _walk(child, f"{path}[{key!r}]", depth + 1)


def _hides_tensors(node: object, seen: set[int]) -> bool:
    if isinstance(node, Tensor):
        return True
    if id(node) in seen or isinstance(node, (type, nn.Module)) or len(seen) > 10_000:
        return False
    seen.add(id(node))
    if isinstance(node, Mapping):
        held = list(node.values())
    elif isinstance(node, (Sequence, set, frozenset)) and not isinstance(node, (str, bytes, range)):
        held = list(node)
    elif dataclasses.is_dataclass(node):
        held = [getattr(node, each.name, None) for each in dataclasses.fields(node)]
    else:  # Look only one level deep, since an arbitrary object may refer to the whole program.
        attributes = getattr(node, "__dict__", {}).values()
        held = [each for each in attributes if isinstance(each, (Tensor, Mapping, list, tuple))]
    return any(_hides_tensors(each, seen) for each in held)


def _is_image(node: object) -> bool:
    return isinstance(node, Tensor) and node.ndim == 3 and node.size(0) in (1, 3)


def _repeats(path: str, node: object) -> bool:
    """Whether this is a sequence of similar items. The outermost tuple and named tuples do not count."""
    if not isinstance(node, (list, tuple)) or hasattr(node, "_fields") or (not path and isinstance(node, tuple)):
        return False
    sorts = {
        (each.dtype, each.ndim) if isinstance(each, Tensor) else dict if isinstance(each, dict) else type(each)
        for each in node
    }
    return len(sorts) == 1


class _Scatter:
    def __init__(self, inputs: Any, devices: int, dim: int) -> None:
        self.devices = devices
        self.dim = dim
        self.nodes = dict(_walk(inputs))
        self.pieces: dict[str, list[int]] = {}
        self.errors: dict[str, str] = {}
        for path, node in self.nodes.items():
            self._try(path, node)
        self.lists = {path: node for path, node in self.nodes.items() if _repeats(path, node)}
        self.size = self._batch_size()
        sample_lists = [path for path in self.lists if self._holds_samples(path)]
        self.per_sample = {each for path in sample_lists for each in self._inside(path)}
        self.used = min(map(len, self.pieces.values()), default=devices)

    def _try(self, path: str, node: object) -> None:
        if isinstance(node, Tensor) and node.ndim == 0:
            self.errors[path] = "is a 0-dim tensor, which scatter cannot split: it raises an error"
        elif isinstance(node, Tensor):
            try:  # The chunks are views, so nothing is copied.
                self.pieces[path] = [each.size(self.dim) for each in node.detach().chunk(self.devices, self.dim)]
            except (RuntimeError, IndexError):
                what = f"{node.ndim}-dim {str(node.layout).removeprefix('torch.')} tensor"
                self.errors[path] = f"is a {what}, which scatter cannot split along axis {self.dim}: it raises an error"
        elif isinstance(node, dict) and node:
            try:
                type(node)(tuple(node.items()))
            except Exception:
                self.errors[path] = f"is a {type(node).__name__}, which scatter cannot rebuild: it raises an error"

    def _inside(self, path: str) -> list[str]:
        return [each for each, _ in _walk(self.nodes[path], path)]

    def _lengths(self, path: str) -> set[int]:
        return {sum(self.pieces[each]) for each in self._inside(path) if each in self.pieces}

    def _looks_like_samples(self, path: str) -> bool:
        node = self.lists[path]
        if all(map(_is_image, node)) and self.dim == 0:
            return True
        if isinstance(node[0], dict) and getattr(node[0].get("boxes"), "ndim", None) == 2:
            return True
        return len(node) > 1 and len({frozenset(self._lengths(f"{path}[{i}]")) for i in range(len(node))}) > 1

    def _batch_size(self) -> int | None:
        """Infer the batch size from the tensors outside lists, or else from the length of a list of samples."""
        in_lists = {each for path in self.lists for each in self._inside(path)}
        lengths = {path: sum(pieces) for path, pieces in self.pieces.items()}
        candidates = (
            [length for path, length in lengths.items() if path not in in_lists]
            or [len(node) for path, node in self.lists.items() if self._looks_like_samples(path)][:1]
            or list(lengths.values())
        )
        return Counter(candidates).most_common(1)[0][0] if candidates else None

    def _holds_samples(self, path: str) -> bool:
        one_each = len(self.lists[path]) == self.size
        if self._lengths(path) <= {self.size}:  # It may hold several views of the whole batch.
            return one_each and self._looks_like_samples(path)
        return one_each or (bool(path) and self._looks_like_samples(path))

    def findings(self) -> Iterator[ScatterFinding]:
        batched = [p for p, pieces in self.pieces.items() if p not in self.per_sample and sum(pieces) == self.size]
        for path, node in self.nodes.items():
            if path in self.errors:
                yield ScatterFinding(path, "unsplittable", self.errors[path])
            elif self.devices == 1:
                continue
            elif path not in self.pieces:
                if problem := self._copied(path, node):
                    yield ScatterFinding(path, "copied_whole", problem)
            elif path in self.per_sample:
                yield ScatterFinding(path, "cut_sample", self._cut(path, node))
            elif path not in batched:
                pieces = self.pieces[path]
                problem = f"has length {sum(pieces)} where the batch has {self.size}, and is cut into {listed(pieces)}"
                yield ScatterFinding(path, "unequal_sizes", problem + self._dropped(path))
            elif path == batched[0]:
                yield from self._shares(path)

    def _cut(self, path: str, tensor: Tensor) -> str:
        pieces = self.pieces[path]
        boxes = tensor.ndim == 2 and (tensor.size(1) == 4 or path.endswith("['boxes']"))
        image = _is_image(tensor) and not path.endswith("['masks']")
        kinds = {"slices": self.dim, "channels": image, "boxes": boxes}
        rows = next((kind for kind, fits in kinds.items() if fits), "rows")
        fate = f"its {rows} are cut across devices into {listed(pieces)}"
        if len(pieces) == 1:
            fate = f"its {rows} are too few to cut across devices"
        return f"belongs to one sample, with shape {tuple(tensor.shape)}: {fate}{self._dropped(path)}"

    def _dropped(self, path: str) -> str:
        """Describe the input that is dropped if this tensor has the fewest pieces and others have more."""
        if len(self.pieces[path]) > self.used or all(len(each) == self.used for each in self.pieces.values()):
            return ""
        return f", so only {self.used} of {self.devices} devices run and the rest of the other inputs is dropped"

    def _copied(self, path: str, node: Any) -> str | None:
        name = type(node).__name__
        if not _parts(node) and _hides_tensors(node, set()):
            return f"is a {name}, which scatter does not open: every device gets its tensors whole and unmoved"
        if isinstance(node, np.ndarray):
            entries = node.shape[self.dim] if -node.ndim <= self.dim < node.ndim else 0
        elif path in self.lists and not any(isinstance(self.nodes[each], Tensor) for each in self._inside(path)):
            # A tuple of numbers is more often a shape than a number for each sample.
            setting = isinstance(node, tuple) and isinstance(node[0], (int, float))
            entries = 0 if setting or _hides_tensors(node, set()) else len(node)
        else:
            return None
        if entries < 2 or entries != self.size or path in self.per_sample:
            return None
        return f"({name}) has an entry for each of {entries} samples, but is no tensor: every device gets all of them"

    def _shares(self, path: str) -> Iterator[ScatterFinding]:
        pieces = self.pieces[path]
        cut = f"has length {self.size} and is cut into {listed(pieces)}"
        if idle := self.devices - sum(map(bool, pieces)):
            problem = f"{cut}, which leaves {idle} of {self.devices} devices with no sample{self._dropped(path)}"
            yield ScatterFinding(path, "idle_device", problem)
        if 1 in pieces:
            problem = f"{cut}: a device with one sample gives BatchNorm, or a std over the batch, nothing to compare"
            yield ScatterFinding(path, "single_sample", problem)
