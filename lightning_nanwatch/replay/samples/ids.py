"""Finds the id of a record, which a person or a script can look up."""

import math
import os
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from lightning_nanwatch.records.redaction import redact
from lightning_nanwatch.utils.batches import leaves

_LONGEST_ID = 200
_ID_FIELDS = ("(file)?path|file|filename|fname|url|uri", "name|key", "id|uid|uuid")  # The first that fits is taken.
_NOT_OF_A_RECORD = re.compile(r"label|class|category|target_id|token|input|position|type|task")
_FILE_NAME = re.compile(r"\S*(/\S+|\.\w{2,5})")


def _fields(record: Any) -> dict[str, object]:
    """The fields of one sample that are a single string or whole number, by path."""
    found: dict[str, object] = {}
    for path, leaf in leaves(record):
        if isinstance(leaf, (Tensor, np.ndarray)) and math.prod(leaf.shape) == 1:
            leaf = leaf.item()
        leaf = leaf[0] if isinstance(leaf, (list, tuple)) and len(leaf) == 1 else leaf
        if isinstance(leaf, (str, int, np.integer, os.PathLike)) and not isinstance(leaf, bool):
            found[path] = leaf
    return found


def find_id(record: Any, others: Iterable[Any] = ()) -> str | None:
    """The record's path, name or id. A field that another record of the batch shares names none of them.

    >>> find_id({"label": 3, "image_id": np.array([17])}), find_id((np.zeros(2), "cats/1.png"))
    ('17', 'cats/1.png')
    """
    rest = [_fields(each) for each in others]
    own = {path: value for path, value in _fields(record).items() if all(each.get(path) != value for each in rest)}
    keys = {path: re.sub(r"\W+", " ", path).strip().rpartition(" ")[2].lower() for path in own}
    for names in _ID_FIELDS:
        for path, key in keys.items():
            if re.fullmatch(rf"(\w*_)?({names})s?", key) and not _NOT_OF_A_RECORD.search(key):
                return str(own[path])
    return next(
        (str(each) for each in own.values() if not isinstance(each, int) and _FILE_NAME.fullmatch(str(each))), None
    )


def bounded(value: object) -> str | None:
    """The user's text, cut in the middle if it is long, since a path's end says as much as its start."""
    if value is None:
        return None
    text = redact(str(value))
    return text if len(text) <= _LONGEST_ID else f"{text[: _LONGEST_ID // 2 - 3]}...{text[-_LONGEST_ID // 2 :]}"
