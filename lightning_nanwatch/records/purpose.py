"""What a collective is for, in the user's terms."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Purpose:
    """Two calls with the same ``subject`` are meant to meet, even if they come from different lines."""

    subject: str
    remedy: str = ""
    is_routine: bool = False  # Every rank makes it at every step, whatever the user's code does.
    is_feature: bool = False  # It is a feature of the loop, which may have asked for a call with another purpose.
    key: str | None = None  # This is the key of the logged value that it syncs.
    ends_run: bool = False  # A signal has ordered it, so the user's code is not to blame if no peer meets it.
