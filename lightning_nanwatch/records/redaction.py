"""Takes the query and the user part out of URLs, since signed links and passwords live there."""

import re
from typing import Any

_SCHEME = r"(?<=[a-zA-Z0-9]://)"
_PASSWORD = r"[^\s/?#:@]*:(?!\d*(?:[/?#]|$))[^\s@]*"  # It may hold a slash, but a port and a path are no password.
_USER = re.compile(rf"{_SCHEME}(?:{_PASSWORD}@)?(?:[^\s/?#]*@)?")
_QUERY = re.compile(r"(://[^\s?]*)\?\S*?(?=['\")\]>,.:;]*(?:\s|$))")
# HTTP clients also quote a path without its host, and a space can cut a query in two.
_PARAMETERS = re.compile(r"(?<=\S)[?&][\w.%-]+=\S*?(?=['\")\]>,.:;]*(?:\s|$))")


def redact(text: str) -> str:
    """Return the text without the query and the user part of any URL in it. Call this before cutting a text short.

    >>> redact("cannot read 'https://ann:pw@host:81/a@2x.png?Signature=s', or /b.png?token=t")
    "cannot read 'https://host:81/a@2x.png', or /b.png"
    """
    text = _USER.sub("", text)
    text = _QUERY.sub(r"\1", text)
    return _PARAMETERS.sub("", text)


def redact_all(value: Any) -> Any:
    """Redact every string in nested lists and dicts."""
    if isinstance(value, dict):
        return {key: redact_all(each) for key, each in value.items()}
    if isinstance(value, list):
        return [redact_all(each) for each in value]
    return redact(value) if isinstance(value, str) else value
