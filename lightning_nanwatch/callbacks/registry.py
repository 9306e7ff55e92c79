"""Lists the checks, and the kinds of incident that they report."""

from collections.abc import Iterable
from importlib import import_module
from types import ModuleType

from lightning_nanwatch.engine.settings import Rules

#: The folders under ``checks/``, in the order in which they judge. ``NanWatch`` turns on every one of them.
CHECKS = [
    "curves",  # The curves come first, so that they include a step that fails.
    "nonfinite",  # The guard comes next, so that a step which it drops misleads no other check.
    "data_split",
    "device",
    "divergence",
    "hang",
    "partial_eval",
    "replicas",
    "schedule",
    "straggler",
    "unused_parameters",
    "exception",  # This comes last, so that it reports only the errors that no other check has explained.
]


def package_of(check: str) -> ModuleType:
    return import_module(f"lightning_nanwatch.checks.{check}")


def severities() -> dict[str, str]:
    """Return every kind of incident, with its usual severity."""
    return {kind: severity for check in CHECKS for kind, severity in package_of(check).KINDS.items()}


def rules_of(silence: Iterable[str] | str, fatal: Iterable[str] | str) -> Rules:
    """Check the user's lists of kinds.

    Raises:
        ValueError: If a kind is unknown, or is in both lists.
    """
    rules = Rules(*(frozenset([each] if isinstance(each, str) else each) for each in (silence, fatal)))
    for option, kinds in vars(rules).items():
        if unknown := kinds - severities().keys():
            raise ValueError(f"`{option}` got {sorted(unknown)}. The kinds are: {', '.join(severities())}.")
    if both := rules.silence & rules.fatal:
        raise ValueError(f"{sorted(both)} cannot be in both `silence` and `fatal`.")
    return rules
