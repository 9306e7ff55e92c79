"""Copies the model's buffers at the start of each step, so that they can be checked for damage and restored."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanwatch.batchnorm.layers import running_statistics
from lightning_nanwatch.capture.large_buffers import LARGE, LargeBuffer
from lightning_nanwatch.compat.modules import own_buffers
from lightning_nanwatch.compat.tensors import copy_all
from lightning_nanwatch.utils.small_tensors import SmallTensors
from lightning_nanwatch.utils.tensors import (
    has_values,
    is_float,
    is_mask,
    is_plain,
    is_sharded,
    nonfinite_kind,
    nonfinite_kinds,
    suspects,
    with_lenient,
    write_back,
)

_Slot = tuple[dict[str, Tensor | None], str]  # This is a module's dict of buffers, and a key in it.


def _copyable(tensor: Tensor | None) -> bool:
    if tensor is None or not has_values(tensor):
        return False
    return tensor.layout == torch.strided and not (tensor.is_nested or is_sharded(tensor))


class Buffers:
    """The model's buffers. They are looked up by name at every step, because models rebind and resize them.

    Running statistics must always be finite, and anything else in them is *damage*. Any other buffer that is not finite
    when first seen is taken to be so by design, as masks and quantization observers are. One that turns non-finite
    later is only *spoiled*. It may be a mere statistic, and if training depends on it, the loss or gradients will show.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._module = module
        self._device = device
        self._slots: dict[str, _Slot] = {}
        self._lenient: set[str] = set()  # These buffers may hold infinities.
        self._ignored: set[str] = set()  # These buffers may hold any value.
        self._seen: set[str] = set()
        #: These buffers are spoiled. They are not watched until they are finite again.
        self.excused: dict[str, str] = {}
        self._last_sound: dict[str, Tensor] = {}  # These are host copies of those that a step has spoiled.

        self._large: dict[str, LargeBuffer] = {}
        self._compared: list[LargeBuffer] = []
        self._originals: list[Tensor | None] = []
        self._layout: Sequence[object] | None = None
        self.saved: dict[str, Tensor] = {}
        self.rescan()
        with torch.no_grad():
            self.save()

    def rescan(self) -> None:
        """Find buffers that were registered since the last scan."""
        self.statistics = running_statistics(self._module)
        slots = {
            f"{prefix}.{key}" if prefix else key: (own_buffers(layer), key)
            for prefix, layer in self._module.named_modules()
            for key in own_buffers(layer).keys()  # noqa: SIM118  (that of a TorchScript module is no dict)
        }
        if list(slots) != list(self._slots):
            self._layout = None
        self._slots = slots
        self.exist = bool(slots)
        self.watch_repaired()

    def follow_models(self) -> None:
        """Look again after a model has joined or left, with gradients off. A buffer that stays keeps its copy."""
        slots = self._slots
        saved = self.saved
        originals = dict(zip(slots, self._originals, strict=False))
        self.rescan()
        kept = {name for name, (owner, _) in self._slots.items() if name in slots and slots[name][0] is owner}
        self._large = {}
        for names in (self._seen, self._lenient, self._ignored):
            names &= kept
        self.excused = {name: kind for name, kind in self.excused.items() if name in kept}
        self._layout = None
        self.save()
        self._originals = [
            originals.get(name, now) if name in kept else now
            for name, now in zip(self._slots, self._originals, strict=True)
        ]
        for name in kept & saved.keys() & self.saved.keys():
            if saved[name].shape == self.saved[name].shape:
                self.saved[name].copy_(saved[name])

    def watch_repaired(self) -> None:
        """Watch again the excused buffers that have become finite."""
        if self.excused:
            current = dict(zip(self._slots, self._current(), strict=True))
            still = nonfinite_kinds((name, current.get(name)) for name in self.excused)
            self._watch_again(self.excused.keys() - still.keys())

    def _watch_again(self, names: set[str]) -> None:
        for name in names:
            del self.excused[name]
            self._ignored.discard(name)
            self._last_sound.pop(name, None)
            self._layout = None

    def _current(self) -> list[Tensor | None]:
        return [owner[key] if key in owner else None for owner, key in self._slots.values()]  # noqa: SIM401

    def named(self) -> Iterator[tuple[str, Tensor]]:
        """The buffers whose values are watched."""
        for name, tensor in zip(self._slots, self._current(), strict=True):
            if tensor is not None and name not in self._ignored and is_float(tensor) and _copyable(tensor):
                yield name, tensor

    def _lay_out(self, current: list[Any]) -> None:
        named = {name: tensor for name, tensor in zip(self._slots, current, strict=True) if _copyable(tensor)}
        new = named.keys() - self._seen - self.statistics.keys()
        for name, found in nonfinite_kinds((name, named[name]) for name in new).items():
            (self._ignored if found == "NaN" else self._lenient).add(name)
        self._seen |= named.keys()
        watched = {name for name in named.keys() - self._ignored if is_float(named[name])}
        strict = watched - self._lenient
        self._places = places = {name: index for index, name in enumerate(self._slots)}
        self._find_large(named)
        self._large_strict = strict & self._large.keys()
        self._large_lenient = (watched - strict) & self._large.keys()
        named = {name: tensor for name, tensor in named.items() if name not in self._large}
        watched -= self._large.keys()
        strict -= self._large.keys()
        self._strict_at = sorted(places[name] for name in strict)
        self._lenient_at = sorted(places[name] for name in watched - strict)
        kinds: dict[tuple[torch.device, torch.dtype, bool], list[str]] = {}
        for name, tensor in named.items():
            kinds.setdefault((tensor.device, tensor.dtype, name in strict), []).append(name)
        self.saved = {name: each.copy for name, each in self._large.items()}
        self._groups = []
        self._join = SmallTensors(self._device)
        self._strict_copies = []  # Each holds many buffers, and is measured as one tensor.
        for (device, dtype, is_strict), names in kinds.items():
            sizes = [named[name].numel() for name in names]
            flat = torch.empty(sum(sizes), device=device, dtype=dtype)
            copies = [part.view(named[name].shape) for part, name in zip(flat.split(sizes), names, strict=True)]
            self.saved.update(zip(names, copies, strict=True))
            self._groups.append((copies, [places[name] for name in names]))
            if is_strict:
                self._strict_copies.append(flat)

    def _find_large(self, named: dict[str, Tensor]) -> None:
        known = self._large
        self._large = {
            name: known[name] if name in known and known[name].fits(each) else LargeBuffer(each)
            for name, each in named.items()
            if each.numel() >= LARGE and is_plain(each) and name not in self.statistics
        }

    def save(self) -> None:
        """Copy the buffers. Call it with gradients off."""
        current: list[Any] = self._current()
        self._originals = current
        layout = [(t.shape, t.dtype, has_values(t)) if type(t) is Tensor else type(t) for t in current]
        if layout != self._layout:
            self._lay_out(current)
            self._layout = layout
        for copies, indices in self._groups:
            copy_all(copies, [current[index] for index in indices])
        for name, large in self._large.items():
            large.save(current[self._places[name]])

    def _large_now(self) -> list[tuple[str, LargeBuffer, Tensor]]:
        slots = ((name, large, self._slots.get(name)) for name, large in self._large.items())
        found = ((name, large, slot[0][slot[1]]) for name, large, slot in slots if slot and slot[1] in slot[0])
        return [(name, large, tensor) for name, large, tensor in found if tensor is not None and has_values(tensor)]

    def compare_large(self) -> Tensor | None:
        """Look for hidden writes to large buffers. The result goes to ``note_comparison`` once it is on the host."""
        if not self._large:
            return None
        flags = {large: flag for _, large, now in self._large_now() if (flag := large.compare(now)) is not None}
        self._compared = list(flags)
        on_device = [each.to(self._device, non_blocking=True) for each in flags.values()]
        return torch.stack(on_device).float() if flags else None

    def has_old_copy(self, name: str) -> bool:
        """Whether this is a large buffer that the step has not copied, so that its copy may lack a hidden write."""
        return name in self._large and not self._large[name].is_copy_new

    def note_comparison(self, flags: Sequence[float]) -> None:
        for large, flag in zip(self._compared, flags, strict=True):
            large.note_comparison(bool(flag))

    def excuse(self, found: dict[str, str]) -> None:
        """Stop watching these buffers, which are spoiled on some rank."""
        for name in found.keys() - self._ignored:
            if name in self.saved and not nonfinite_kind(self.saved[name]):
                self._last_sound[name] = self.saved[name].to("cpu", copy=True)
            self.excused[name] = found[name]
            self._ignored.add(name)
            self._layout = None

    def go_back_to_sound(self) -> list[str]:
        """Make ``restore`` put back the last sound values of the buffers that are still spoiled, and name those."""
        spoiled = nonfinite_kinds((name, self.saved.get(name)) for name in self._last_sound)
        names = [name for name in spoiled if self.saved[name].shape == self._last_sound[name].shape]
        for name in names:
            self.saved[name].copy_(self._last_sound[name])
        self._watch_again(set(names))
        return names

    def measure(self) -> Tensor | None:
        """A number on the device that is not finite if a buffer, or its saved copy, may be damaged."""
        if not (self._strict_at or self._lenient_at or self._large):
            return None
        current = self._current()
        strict = [tensor for index in self._strict_at if (tensor := current[index]) is not None and has_values(tensor)]
        lenient = [
            tensor for index in self._lenient_at if (tensor := current[index]) is not None and has_values(tensor)
        ]
        strict += self._strict_copies
        for name, large, tensor in self._large_now() if self._large else ():
            written = [tensor] if large.is_written(tensor) else []
            strict += [*written, *[large.copy] * large.is_copy_new] if name in self._large_strict else []
            lenient += written if name in self._large_lenient else []
        return with_lenient(self._join.total(strict), lenient) if strict or lenient else None

    def restore(self) -> None:
        """Put back the buffers as they were at ``save``."""
        for (name, (owner, key)), original in zip(self._slots.items(), self._originals, strict=False):
            owner[key] = original
            if original is None or name not in self.saved or not has_values(original):
                continue
            # After a hidden write, the copy of a large buffer may be older than the step.
            if name not in self._large or self._large[name].is_written(original) or nonfinite_kind(original):
                write_back(original, self.saved[name])

    def _watched(self, before: bool) -> dict[str, Tensor]:
        return {n: t for n, t in self.saved.items() if n not in self._ignored} if before else dict(self.named())

    def damage(self, before: bool = False) -> dict[str, str]:
        """Return the kind of damage in each running statistic, or in its saved copy if ``before``."""
        return nonfinite_kinds((name, each) for name, each in self._watched(before).items() if name in self.statistics)

    def spoiled(self, before: bool = False, between_steps: bool = False) -> dict[str, str]:
        """The same for the other buffers that have not been excused.

        A buffer that turns out to be extreme by design may hold infinities from then on. So may one that was filled
        with an infinity outside a step, which is how a running minimum is reset.
        """
        named = {name: each for name, each in self._watched(before).items() if name not in self.statistics}
        found = nonfinite_kinds(named.items(), self._lenient)
        for name in suspects(named.items()).keys() - self._lenient:
            is_filled = name in found and bool(named[name].isinf().all())
            reset = is_filled and (before or between_steps)
            if reset or self._by_design(name, named[name], found.get(name)):
                self._lenient.add(name)
                self._layout = None
                found.pop(name, None)
        return found

    def may_be_infinite(self, name: str) -> bool:
        return name in self._lenient or name in self._ignored

    def _by_design(self, name: str, tensor: Tensor, kind: str | None) -> bool:
        if kind is None:  # The values are finite but may be huge, as in a mask filled with the dtype's minimum.
            return True
        if kind == "Inf":
            owner = self._module.get_submodule(name.rpartition(".")[0])
            fresh = name not in self.saved or self.saved[name].shape != tensor.shape
            return fresh or hasattr(owner, "calculate_qparams")
        return kind == "-Inf" and is_mask(tensor) and bool(tensor.eq(0).any())
