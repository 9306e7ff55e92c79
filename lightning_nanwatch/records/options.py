"""The user's choices. Every callback, ``guard``, ``NANWATCH`` and the command build one ``Options``."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

from lightning_nanwatch.records.incident import KINDS, Incident

PathLike = str | os.PathLike
Diagnose = bool | Literal["always"]

ACTIONS = ("raise", "skip", "rollback", "warn")
_LEAST_COUNTS = {
    "max_consecutive_skips": 0,
    "snapshot_every_n_steps": 1,
    "max_rollbacks": 1,
    "max_bundles": 0,
    "min_batch_size": 1,
    "max_rank_runs": 1,
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The docstrings of the callbacks explain these.

    Raises:
        ValueError: If an option has a value that it cannot take.
    """

    on_nonfinite: str = "raise"
    on_spike: str = "warn"
    sync_batchnorm: bool = False
    hang_timeout: float | None = None
    dirpath: PathLike | None = None
    track: Sequence[str] = ()
    silence: Sequence[str] = ()
    fatal: Sequence[str] = ()
    max_consecutive_skips: int = 10
    max_skip_share: float = 0.25
    snapshot_every_n_steps: int = 100
    max_rollbacks: int = 5
    checkpoint_on_stop: bool = True
    diagnose: Diagnose = True
    diagnosis_timeout: float = 120.0
    max_bundles: int = 3
    watch_layers: bool = False
    describe_sample: Callable[[Any, int], object] | None = None
    on_incident: Callable[[Incident], object] | None = None
    min_batch_size: int = 4
    max_rank_runs: int = 16
    every_n_steps: int | None = None  # With None, each periodic check has its own default.

    def __post_init__(self) -> None:
        self._check_values()
        for name in ("track", "silence", "fatal"):
            object.__setattr__(self, name, _names(name, getattr(self, name)))
        for name in ("silence", "fatal"):
            if unknown := set(getattr(self, name)) - KINDS.keys():
                raise ValueError(f"`{name}` got {sorted(unknown)}. The kinds are: {', '.join(KINDS)}.")
        if both := set(self.silence) & set(self.fatal):
            raise ValueError(f"{sorted(both)} cannot be in both `silence` and `fatal`.")

    def _check_values(self) -> None:
        def check(name: str, is_valid: Callable[[Any], bool], expected: str) -> None:
            require(is_valid(getattr(self, name)), name, getattr(self, name), expected)

        for name in ("on_nonfinite", "on_spike"):
            check(name, ACTIONS.__contains__, f"one of {', '.join(map(repr, ACTIONS))}")
        for name in ("describe_sample", "on_incident"):
            check(name, lambda value: value is None or callable(value), "a function")
        for name, least in _LEAST_COUNTS.items():
            require_count(name, getattr(self, name), least)
        if self.every_n_steps is not None:
            require_count("every_n_steps", self.every_n_steps, 1)
        check("sync_batchnorm", lambda value: isinstance(value, bool), "True or False")
        check("diagnose", lambda value: isinstance(value, bool) or value == "always", 'True, False or "always"')
        check("max_skip_share", lambda value: _is_number(value) and 0 <= value <= 1, "between 0 and 1")
        check("diagnosis_timeout", lambda value: _is_number(value) and value > 0, "a number of seconds above 0")
        if self.hang_timeout is not None:
            expected = "a number of seconds above 0, or None"
            check("hang_timeout", lambda value: _is_number(value) and 0 < value < 1e8, expected)
        if self.dirpath is not None:
            check("dirpath", _is_local, "the path of a local folder")
            object.__setattr__(self, "dirpath", os.fspath(self.dirpath))


NAMES = frozenset(each.name for each in fields(Options))


def require(is_valid: bool, option: str, value: object, expected: str) -> None:
    if not is_valid:
        raise ValueError(f"`{option}` must be {expected}, got {value!r}.")


def require_count(option: str, value: Any, least: int) -> None:
    require(type(value) is int and value >= least, option, value, f"{least} or more")


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def _is_local(path: object) -> bool:
    return isinstance(path, (str, os.PathLike)) and "://" not in os.fspath(path)


def _names(option: str, value: Any) -> tuple[str, ...]:
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    require(all(isinstance(name, str) for name in names), option, value, "a list of names")
    return tuple(dict.fromkeys(names))
