"""A dispatch mode that gives a sample the same random numbers however the batch is split.

Dropout keeps everything. A draw with one row for each sample is recorded on one device, and each rank gets its rows.
Any other draw becomes a constant, since nothing shows which of its elements belong to which sample.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.compat.dispatch import TorchDispatchMode, default_arguments, named_arguments

_CONSTANT = 0.6  # This is a quantile. The median would make normal noise vanish.
_SWITCHES = {"dropout_p": 0.0, "dropout": 0.0, "training": False}  # For fused attention, cuDNN's RNNs and RReLU.
_UNIFORM = {"rand", "rand_like", "uniform", "uniform_"}
_NORMAL = {"randn", "randn_like", "normal", "normal_"}
_INTEGER = {"randint", "randint_like", "random_"}
_DRAWS = _UNIFORM | _NORMAL | _INTEGER | {"bernoulli", "exponential_", "multinomial"}


class SharedNoise(TorchDispatchMode):
    """Replaces torch's random draws while it is active.

    Args:
        size: Samples in the global batch.
        rows: This rank's samples, or None on one device, where ``draws`` is filled.
        draws: The recorded quantiles, by the number of the call.
    """

    def __init__(self, size: int, rows: range | None, draws: dict[int, Tensor]) -> None:
        super().__init__()
        self._size = size
        self._rows = rows
        self.draws = draws
        self._calls = 0
        self._generator = torch.Generator().manual_seed(0)
        self.uncontrolled: set[str] = set()
        self.gathered = False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        self.gathered |= "c10d" in func.namespace and "gather" in name
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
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

    def _quantiles(self, shape: torch.Size) -> Tensor:
        self._calls += 1
        if self._rows is None and shape[:1] == (self._size,):
            self.draws[self._calls] = torch.rand(shape, generator=self._generator).clamp(1e-6, 1 - 1e-6)
        draw = self.draws.get(self._calls)
        if draw is not None and self._rows is not None and draw.ndim == len(shape):
            for axis, length in enumerate(shape):
                if draw.shape[axis] == self._size and length == len(self._rows):
                    draw = draw.narrow(axis, self._rows.start, length)
        return draw if draw is not None and draw.shape == shape else torch.full(shape, _CONSTANT)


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
