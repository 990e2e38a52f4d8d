"""What the pattern finders share."""

from collections.abc import Callable
from dataclasses import dataclass

from ort_ops.graph.value import Node, Value


@dataclass(frozen=True)
class Match:
    summary: str
    build: Callable[[], Value]  # adds the nodes that replace the matched node's output


def source(value: Value | None, *op_types: str, through: tuple[str, ...] = ()) -> Node | None:
    """The standard node of one of these types that makes the value, looking through Identity and `through`."""
    while value is not None and (node := value.producer) is not None and not node.domain:
        if node.op_type in op_types:
            return node
        value = node.optional(0) if node.op_type in ("Identity", *through) else None
    return None
