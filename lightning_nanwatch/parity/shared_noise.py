"""Gives a sample the same random numbers however the batch is split.

Dropout keeps everything. A draw with one row for each sample comes from a fixed seed, share by share. Any other draw of
torch's becomes a constant, since nothing shows which of its elements belong to which sample.
"""

import random
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_nanwatch.compat.dispatch import TorchDispatchMode, default_arguments, named_arguments
from lightning_nanwatch.utils.patches import Patches

Shape = tuple[int, ...]

_MOST_DRAWS = 20_000  # A loop that draws until it likes the result would never end on constants.
_NOT_DRAWS = {"seed", "getstate", "setstate", "get_state", "set_state", "getrandbits", "bytes", "randbytes"}
_CONSTANT = 0.6  # This is a quantile. The median would make normal noise vanish.
_SWITCHES = {"dropout_p": 0.0, "dropout": 0.0, "training": False}  # For fused attention, cuDNN's RNNs and RReLU.
_UNIFORM = {"rand", "rand_like", "uniform", "uniform_"}
_NORMAL = {"randn", "randn_like", "normal", "normal_"}
_INTEGER = {"randint", "randint_like", "random_"}
_DRAWS = _UNIFORM | _NORMAL | _INTEGER | {"bernoulli", "exponential_", "multinomial"}


class SharedNoise(TorchDispatchMode):
    """Replaces the draws of torch, and of the global generators of Python and NumPy, from ``begin`` to ``end``.

    Args:
        of_ranks: On one device, these are the ``shapes`` that the ranks have drawn. On a rank it is None.
    """

    def __init__(self, of_ranks: set[Shape] | None) -> None:
        super().__init__()
        self.shapes: set[Shape] = set()
        self.uncontrolled: set[str] = set()
        self.gathered = False
        self.reduced = False
        self.is_on = False
        self.has_begun = False
        self._of_ranks = of_ranks
        self._splits: dict[int, list[int]] = {}
        self._turns: Counter[Shape] = Counter()
        self._draws = 0
        self._patches = Patches()

    def note_batch(self, sizes: list[int]) -> None:
        """A batch is made of shares of these sizes."""
        self._splits[sum(sizes)] = sizes

    def begin(self) -> None:
        if not self.has_begun:
            self.has_begun = True
            self.__enter__()
        self._turns.clear()
        self._draws = 0
        if not self.is_on:
            self.is_on = True
            for module, kind in ((random, random.Random), (np.random, np.random.RandomState)):
                for name in set(module.__all__).intersection(dir(kind)) - _NOT_DRAWS:
                    self._patches.set(module, name, partial(self._draw_on_host, getattr(module, name), kind, name))

    def end(self) -> None:
        self.is_on = False
        self._patches.close()

    def close(self) -> None:
        self.end()
        self.__exit__(None, None, None)

    def _draw_on_host(self, original: Callable[..., Any], kind: type, name: str, /, *args: Any, **kwargs: Any) -> Any:
        self._draws += 1
        if not self.is_on or self._draws > _MOST_DRAWS:
            return original(*args, **kwargs)
        if name in ("shuffle", "permutation"):
            return None if name == "shuffle" else np.array(args[0] if np.ndim(args[0]) else range(args[0]))
        values = getattr(kind(0), name)(*args, **kwargs)
        if isinstance(values, np.ndarray) and (sizes := self._shares(values.shape)):
            return np.concatenate([values[:size] for size in sizes])
        return values

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if self.is_on and "c10d" in func.namespace:
            self.gathered |= "gather" in name
            self.reduced |= name == "allreduce_" and args[0][0].requires_grad
        if not self.is_on or torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        self._draws += 1
        if self._draws > _MOST_DRAWS or (name.endswith("_") and isinstance(args[0], nn.Parameter)):
            return func(*args, **kwargs)
        if name in ("dropout", "feature_dropout", "alpha_dropout"):  # These arrive whole in inference mode.
            return args[0].clone()
        names = list(default_arguments(func))
        given = named_arguments(func, args, kwargs)
        if name == "bernoulli_":
            return args[0].fill_(1)
        if name == "native_dropout":
            scale = 1 / (1 - args[1]) if args[2] is not False and args[1] < 1 else 1.0  # Its backward expects this.
            return args[0] * scale, torch.ones_like(args[0], dtype=torch.bool)
        if off := _SWITCHES.keys() & names:
            given |= {key: _SWITCHES[key] for key in off}
            return func(*(given[key] for key in names[: len(args)]), **{key: given[key] for key in kwargs})
        result = func(*args, **kwargs)
        if name in _DRAWS:
            return result.copy_(_values(name, given, self._quantiles(result.shape).to(result.device)))
        if name == "randperm":
            return result.copy_(torch.arange(len(result)))
        if "rnn" not in name and "attention" not in name:
            self.uncontrolled.add(name)
        return result

    def _shares(self, shape: Shape) -> list[int]:
        """The rows of a draw that each rank makes, or none if it has no row for each sample."""
        self.shapes.add(shape)
        sizes = self._splits.get(shape[0], []) if shape else []
        if (
            self._of_ranks is None
            or shape not in self._of_ranks
            or (sizes and (sizes[0], *shape[1:]) in self._of_ranks)
        ):
            return sizes
        # The ranks have drawn this very shape, so it does not grow with the batch.
        return [shape[0]] if shape and any(shape[0] in each for each in self._splits.values()) else []

    def _quantiles(self, shape: Shape) -> Tensor:
        if not (sizes := self._shares(shape := tuple(shape))):
            return torch.full(shape, _CONSTANT, device="cpu")
        self._turns[shape[1:]] += 1
        draws = [np.random.RandomState(self._turns[shape[1:]]).rand(size, *shape[1:]) for size in sizes]
        return torch.from_numpy(np.concatenate(draws)).float().clamp(1e-6, 1 - 1e-6)


def _values(name: str, given: dict[str, Any], quantiles: Tensor) -> Tensor:
    if name in _NORMAL:
        return given.get("mean", 0.0) + given.get("std", 1.0) * torch.special.ndtri(quantiles)
    if name == "bernoulli":
        return quantiles < given.get("p", given["self"])
    if name == "exponential_":
        return -quantiles.log() / given.get("lambd", 1.0)
    if name == "multinomial":
        if quantiles.shape[-1] > 1 and not given.get("replacement"):
            return given["self"].topk(quantiles.shape[-1]).indices
        totals = given["self"].float().cumsum(-1)
        return torch.searchsorted(totals, quantiles * totals[..., -1:])
    low = given.get("low", given.get("from", 0))
    high = given.get("high", given.get("to"))
    values = low + quantiles.double() * ((1 if high is None else high) - low)
    return values.floor() if name in _INTEGER else values
