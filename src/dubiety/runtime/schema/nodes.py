"""Stored objects as plain data, which is how migrations see them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Node:
    """An object that has been read but not yet built."""

    tag: str
    fields: dict[str, Any]


# Takes a node's fields, whose own nodes are migrated already, and gives what stands in its place.
Step = Callable[[dict[str, Any]], Any]


def to(tag: str, **added: Any) -> Step:
    """The step that gives a node this `tag`, and the `added` fields."""
    return lambda fields: Node(tag, fields | added)
