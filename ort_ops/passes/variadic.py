"""Takes the operands of Sum, Max and Min two at a time. CUDA's kernel gives wrong results when it broadcasts more."""

from collections.abc import Sequence
from functools import partial, reduce

from ort_ops.graph.builder import Builder
from ort_ops.graph.value import Node, Value
from ort_ops.passes.splice import splice


def _may_broadcast_several(node: Node) -> bool:
    if node.domain or node.op_type not in ("Sum", "Max", "Min") or len(node.inputs) < 3 or node.aliased:
        return False
    shapes = {node.input(index).shape for index in range(len(node.inputs))}
    return None in shapes or len(shapes) > 1


def _in_pairs(node: Node) -> Sequence[Value] | None:
    if not _may_broadcast_several(node):
        return None
    return [reduce(partial(node.builder.op, node.op_type), node.inputs[1:], node.input(0))]


def split_variadic(g: Builder) -> None:
    """For after differentiating, since operands that tie would share a gradient unequally in pairs."""
    if any(map(_may_broadcast_several, g.nodes)):
        splice(g, _in_pairs)
