"""Refuses YAML or JSON that is nested so deeply that a parser would crash, or would take minutes."""

from contextlib import suppress
from dataclasses import dataclass

import yaml

MOST_LEVELS = 50
_MOST_VALUES = 1_000_000


@dataclass
class _Node:
    anchor: str | None
    levels: int = 0
    values: int = 1


def require_shallow(text: str | bytes) -> None:
    """Read the text as a stream of events, which needs no recursion. Errors of syntax are left to the real parser.

    Raises:
        ValueError: If it is nested too deeply, or if its aliases make it too large.
    """
    path = [_Node(None)]
    anchors: dict[str | None, _Node] = {}
    with suppress(yaml.YAMLError):
        for event in yaml.parse(text, yaml.SafeLoader):
            if isinstance(event, yaml.CollectionStartEvent):
                path.append(_Node(event.anchor))
                node = _Node(None)
            elif isinstance(event, yaml.CollectionEndEvent):
                node = path.pop()
                anchors[node.anchor] = node
            elif isinstance(event, yaml.AliasEvent):
                if any(each.anchor == event.anchor for each in path):
                    raise ValueError(f"it is nested without end, because the alias *{event.anchor} contains itself.")
                node = anchors.get(event.anchor, _Node(None))
            else:
                node = _Node(None)
            parent = path[-1]
            parent.levels = max(parent.levels, node.levels + 1)
            parent.values += node.values
            if len(path) + node.levels > MOST_LEVELS:
                raise ValueError(f"it is nested more than {MOST_LEVELS} levels deep.")
            if parent.values > _MOST_VALUES:
                raise ValueError(f"it is nested so that it holds more than {_MOST_VALUES:,} values.")
