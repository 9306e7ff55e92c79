"""Explains two common mistakes of scripts: a checkpoint whose keys have a wrapper's prefix, and a batch that
``nn.DataParallel`` cannot split."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lightning_nanwatch.job import verdict
from lightning_nanwatch.parity.scatter import check_scatter
from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident, NanWatchError
from lightning_nanwatch.records.internal_errors import InternalErrors
from lightning_nanwatch.records.options import Options
from lightning_nanwatch.records.user_code import calling_line, code_at, short
from lightning_nanwatch.reporting.message import completed_alone
from lightning_nanwatch.reporting.reporter import Reporter

_DEEPEST = 3  # A prefix has at most this many parts, as in "model._orig_mod.module.".


def differing_prefixes(own: Iterable[str], loaded: Iterable[str]) -> tuple[str, str] | None:
    """The model's prefix and the checkpoint's, if no key matches, and most of the model's would without these.

    >>> differing_prefixes(["fc.weight", "fc.bias"], ["module.fc.weight", "module.fc.bias"])
    ('', 'module.')
    >>> differing_prefixes(["fc.weight", "fc.bias"], ["head.weight", "head.bias", "body.weight"]) is None
    True
    """
    ours = set(own)
    theirs = {each for each in loaded if isinstance(each, str)}
    if not ours or ours & theirs:
        return None
    pairs = [(first, second) for first in _prefixes(ours) for second in _prefixes(theirs)]
    for first, second in sorted(pairs, key=lambda pair: len(pair[0] + pair[1])):
        matching = _under(ours, first) & _under(theirs, second)
        has_layers = any("." in each for each in matching) or not (first and second)
        if has_layers and 2 * len(matching) > len(ours):
            return first, second
    return None


def _prefixes(keys: set[str]) -> list[str]:
    parts = [key.split(".") for key in keys]
    counts = Counter(".".join(each[:depth]) + "." for each in parts for depth in range(1, min(len(each), _DEEPEST + 1)))
    return ["", *(prefix for prefix, _ in counts.most_common(8))]


def _under(keys: set[str], prefix: str) -> set[str]:
    return {key.removeprefix(prefix) for key in keys if key.startswith(prefix)}


def _own_keys(module: nn.Module) -> list[str]:
    """``state_dict`` would run the user's hooks, and under FSDP it is a collective."""
    return [name for name, _ in module.named_parameters()]


def _at_callers_line(incident: Incident) -> Incident:
    if (line := calling_line()) is None:
        return incident
    return replace(incident, source=short(*line)).with_evidence(origin=f"{short(*line)}\n    {code_at(*line)}")


def _unmatched(own: str, loaded: str, is_refused: bool) -> Incident:
    spelled = [f"begin with {each!r}" if each else "have no such prefix" for each in (own, loaded)]
    found = f"the checkpoint's keys {spelled[1]}, and the model's {spelled[0]}"
    if not loaded:
        found = f"the model's keys {spelled[0]}, and the checkpoint's {spelled[1]}"
    renamed = f"{own!r} + " * bool(own) + (f"key.removeprefix({loaded!r})" if loaded else "key")
    evidence = Evidence(
        found=f"no key matches: {found}",
        effect=None if is_refused else "strict=False has let that pass, so the model keeps the weights that it had",
        mechanism="a wrapper such as DistributedDataParallel, DataParallel or torch.compile adds such a prefix",
        remedy=f"load {{{renamed}: value for key, value in state.items()}}, and save and load the unwrapped model",
    )
    severity = "error" if is_refused else "warning"
    return _at_callers_line(
        Incident("checkpoint_mismatch", "A checkpoint was not loaded", [], severity, evidence=evidence)
    )


class Mistakes:
    """A script may notice either mistake itself, and try again. So nothing is said until it goes on, or ends."""

    def __init__(
        self, folder: Callable[[], Path], options: Callable[[], Options], on_report: Callable[[], None]
    ) -> None:
        self._folder = folder
        self._options = options
        self._on_report = on_report
        self._noting = InternalErrors().tolerated("look into an error of the script's")
        self._loads: list[tuple[weakref.ref[nn.Module], Incident]] = []
        self._error: tuple[int, type, Incident] | None = None  # The error itself would keep its frames alive.
        self._reported: set[object] = set()

    def note_load(self, module: nn.Module, state: Any, error: BaseException | None) -> None:
        """``state`` is empty for a load that has worked."""
        with self._noting:
            if self._loads:  # The script may have loaded the model inside its wrapper, or the wrapper around it.
                self._loads = [(ref, each) for ref, each in self._loads if not _are_nested(ref(), module)]
            prefixes = differing_prefixes(_own_keys(module), state) if isinstance(state, Mapping) and state else None
            if prefixes is not None and error is not None:
                self._error = id(error), type(error), _unmatched(*prefixes, is_refused=True)
            elif prefixes is not None:
                self._loads.append((weakref.ref(module), _unmatched(*prefixes, is_refused=False)))

    def note_scatter(self, wrapper: nn.DataParallel, args: Any, kwargs: dict[str, Any], error: BaseException) -> None:
        if isinstance(error, (torch.OutOfMemoryError, NanWatchError)) or not wrapper.device_ids:
            return
        with self._noting:
            inputs = dict([*enumerate(args), *kwargs.items()]) if kwargs else args
            if findings := check_scatter(inputs, wrapper.device_ids, wrapper.dim):
                findings.sort(key=lambda each: each.kind != "unsplittable")
                lines = [f"inputs{each.path} {each.problem}" for each in findings[:4]]
                lines += [f"and {len(findings) - 4} more, which check_scatter lists"] * (len(findings) > 4)
                evidence = Evidence(
                    found="\n".join(lines),
                    why=f"nn.DataParallel cuts every tensor of its inputs, and it has raised {type(error).__name__}",
                    remedy="use DistributedDataParallel, which splits no batch, and start the script with torchrun",
                )
                summary = "nn.DataParallel cannot split this batch"
                incident = Incident("exception", summary, [], path=f"inputs{findings[0].path}", evidence=evidence)
                self._error = id(error), type(error), _at_callers_line(incident)

    def report_loads(self) -> None:
        """Raises ``NanWatchError`` if the user has made this kind fatal."""
        while self._loads:
            incident = self._report(self._loads.pop(0)[1], ends_run=False)
            if incident is not None and incident.action == "raise":
                raise NanWatchError(incident)

    def explain(self, error: BaseException) -> bool:
        """The script ends on this error. Return whether it is one of these mistakes."""
        if self._error is None or self._error[:2] != (id(error), type(error)):
            return False
        self._report(self._error[2], ends_run=True)
        return True

    def _report(self, incident: Incident, ends_run: bool) -> Incident | None:
        options = self._options()
        if incident.kind in options.silence or (incident.kind, incident.source) in self._reported:
            return None
        self._reported.add((incident.kind, incident.source))
        rank, world_size = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
        )
        action = "raise" if ends_run or incident.kind in options.fatal else "warn"
        incident = completed_alone(replace(incident, ranks=[rank], action=action), rank, world_size, "cpu")
        if rank == 0:
            reporter = Reporter(self._folder(), on_incident=options.on_incident)
            reporter.record(incident)
            if action == "raise":
                self._on_report()
                verdict.remember(incident, reporter.path)
        return incident


def _are_nested(first: nn.Module | None, second: nn.Module) -> bool:
    return first is not None and (
        any(each is first for each in second.modules()) or any(each is second for each in first.modules())
    )
