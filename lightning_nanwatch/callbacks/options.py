"""Checking the values of options."""

import os
from collections.abc import Sequence

PathLike = str | os.PathLike


def require(valid: bool, option: str, value: object, expected: str) -> None:
    if not valid:
        raise ValueError(f"`{option}` must be {expected}, got {value!r}.")


def is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def is_count(value: object, least: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def require_limits(max_consecutive_skips: int, max_skip_share: float, diagnosis_timeout: float) -> None:
    in_a_row, share, seconds = max_consecutive_skips, max_skip_share, diagnosis_timeout
    require(is_count(in_a_row, 0), "max_consecutive_skips", in_a_row, "0 or more")
    require(is_number(share) and 0 <= share <= 1, "max_skip_share", share, "between 0 and 1")
    require(is_number(seconds) and seconds > 0, "diagnosis_timeout", seconds, "a number of seconds above 0")


def require_action(option: str, value: object, choices: Sequence[str]) -> None:
    require(value in choices, option, value, f"one of {', '.join(map(repr, choices))}")
