"""Takes the query and the user part out of URLs, since signed links and passwords live there."""

import re
from typing import Any

# `pathlib` leaves one slash of the two, and JSON may put a backslash before each.
_SCHEME = r"([a-zA-Z0-9]:(?:\\?/){2}|[a-zA-Z0-9]{2}:/(?=[^\s/]*@[^\s/]*/))"
# A password may hold a slash. But a port and a path are no password, and neither is the next URL of a chain.
_PASSWORD = r"[^\s/?#:@]*:(?!\d*(?:[/?#]|$))(?:(?!://)[^\s@])*"
_USER = re.compile(rf"{_SCHEME}(?:{_PASSWORD}@)?(?:[^\s/?#]*@)?")
_TO_ITS_END = r"\S*?(?=['\")\]>,.:;]*(?:\s|$))"
_QUERY = re.compile(rf"(\w\w:\\?/[^\n?]{{0,2048}})(?<=\S)\?(?=\S){_TO_ITS_END}")
# HTTP clients also quote a path without its host, and a space can cut a query in two.
_PARAMETERS = re.compile(rf"(?<=\S)[?&][\w.%-]+={_TO_ITS_END}")


def redact(text: str) -> str:
    """Return the text without the query and the user part of any URL in it. Call this before cutting a text short.

    >>> redact("cannot read 'https://ann:pw@host:81/a@2x.png?Signature=s', or /b.png?token=t")
    "cannot read 'https://host:81/a@2x.png', or /b.png"
    """
    text = _USER.sub(r"\1", text)
    if (mark := text.find("?")) < 0:
        return text
    text = _PARAMETERS.sub(lambda found: found[0] if found.end() <= mark else "", text)
    return _QUERY.sub(r"\1", text)


def redact_all(value: Any) -> Any:
    """Redact every string in nested lists and dicts."""
    if isinstance(value, dict):
        return {key: redact_all(each) for key, each in value.items()}
    if isinstance(value, list):
        return [redact_all(each) for each in value]
    return redact(value) if isinstance(value, str) else value
