"""What recognisers ask about a graph.

A replaced value becomes an Identity of its stand-in, so every question here looks through Identity.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ort_ops.autodiff import contrib
from ort_ops.graph.builder import Builder
from ort_ops.graph.dims import Symbol
from ort_ops.graph.export import live_nodes
from ort_ops.graph.registry import RULES
from ort_ops.graph.value import Node, Value, origin
from ort_ops.passes.shape_sources import content_reads


def is_plain(node: Node) -> bool:
    """Whether a pattern may swallow the node, which would lose a user's gradient rule, or our refusal."""
    rule = RULES.get((node.domain, node.op_type))
    is_ours = rule is None or getattr(rule, "__module__", "").startswith("ort_ops.")
    return is_ours and not node.aliased and not any(contrib.unhandled(node))


def made_by(value: Value | None, *op_types: str, domain: str = "") -> Node | None:
    """The node whose first output this is, if it is of one of these types."""
    if value is None or (node := origin(value).producer) is None or node.output is not origin(value):
        return None
    return node if node.op_type in op_types and node.domain == domain and is_plain(node) else None


_FOLDED = {"Sqrt": np.sqrt, "Reciprocal": np.reciprocal, "Mul": np.multiply, "Div": np.divide, "Pow": np.power}


def number(value: Value | None) -> float | None:
    """The one entry of a constant, of whatever rank. A weight is no constant."""
    if value is None:
        return None
    if (known := origin(value).known) is not None:
        return float(known.item()) if known.size == 1 and not isinstance(known.item(), Symbol | None) else None
    if value.dtype is None or not value.dtype.is_floating_point():
        return None
    if node := made_by(value, "Cast", "CastLike", "Reshape", "Squeeze", "Unsqueeze"):
        found = number(node.input(0))
    elif (node := made_by(value, *_FOLDED)) and None not in (operands := _numbers(node)):
        with np.errstate(all="ignore"):
            found = _FOLDED[node.op_type](*operands)
    else:
        return None
    with np.errstate(all="ignore"):
        return None if found is None else float(np.array(found).astype(value.dtype.numpy()))


def _numbers(node: Node) -> list[float | None]:
    small = all(each is not None and each.shape is not None and set(each.shape) <= {1} for each in node.inputs)
    return [number(each) for each in node.inputs] if small else [None]


class View:
    """The graph as it stood when a recogniser's pass began."""

    def __init__(self, g: Builder, outputs: Sequence[Value]) -> None:
        nodes = live_nodes(g.nodes, outputs)[0]
        self.builder, self.live = g, set(nodes)
        self._outputs = {origin(value) for value in outputs}
        self._origins: dict[Value, Value] = {}
        self._readers: dict[Value, list[Node]] = defaultdict(list)
        for node in nodes:
            if node.op_type == "Identity" and not node.domain:
                self._origins[node.output] = origin(node.output)
            else:
                for value in content_reads(node):
                    if value is not None:
                        self._readers[origin(value)].append(node)

    def readers(self, value: Value) -> list[Node]:
        """The nodes that read the value's contents, once for each time they do."""
        return self._readers.get(self._origins.get(value, value), [])

    def only_reader(self, value: Value) -> Node | None:
        """The one node that needs the value's contents, if nothing else does."""
        readers = self.readers(value)
        return readers[0] if len(readers) == 1 and self._origins.get(value, value) not in self._outputs else None
