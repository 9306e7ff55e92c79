"""Validates the values of options."""

import os
from collections.abc import Sequence

PathLike = str | os.PathLike


def require(valid: bool, option: str, value: object, expected: str) -> None:
    if not valid:
        raise ValueError(f"`{option}` must be {expected}, got {value!r}.")


def is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def require_count(option: str, value: object, least: int) -> None:
    valid = isinstance(value, int) and not isinstance(value, bool) and value >= least
    require(valid, option, value, f"{least} or more")


def require_limits(max_consecutive_skips: int, max_skip_share: float, diagnosis_timeout: float) -> None:
    share, seconds = max_skip_share, diagnosis_timeout
    require_count("max_consecutive_skips", max_consecutive_skips, 0)
    require(is_number(share) and 0 <= share <= 1, "max_skip_share", share, "between 0 and 1")
    require(is_number(seconds) and seconds > 0, "diagnosis_timeout", seconds, "a number of seconds above 0")


def require_action(option: str, value: object, choices: Sequence[str]) -> None:
    require(value in choices, option, value, f"one of {', '.join(map(repr, choices))}")


def require_diagnose(value: object) -> None:
    require(isinstance(value, bool) or value == "always", "diagnose", value, 'True, False or "always"')
