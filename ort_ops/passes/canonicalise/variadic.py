"""Takes the operands of Sum, Max and Min two at a time. CUDA's kernel gives wrong results when it broadcasts more."""

from functools import partial, reduce

from ort_ops.ir import Graph, Node, Value, rewrite


def _in_pairs(node: Node) -> Value | None:
    if not node.is_a("Sum", "Max", "Min") or len(node.inputs) < 3 or node.aliased:
        return None
    shapes = {node.input(index).shape for index in range(len(node.inputs))}
    may_broadcast = None in shapes or len(shapes) > 1
    return reduce(partial(node.builder.op, node.op_type), node.inputs[1:], node.input(0)) if may_broadcast else None


def split_variadic(g: Graph) -> None:
    """For after differentiating, since operands that tie would share a gradient unequally in pairs."""
    rewrite(g, _in_pairs, in_bodies=True)
