"""Gathers the casts and joins of weights at the start of a step, and the splits of their gradients at its end.

Side by side, each kind takes one launch, rather than one for each weight.
"""

from collections.abc import Sequence

from ort_ops.ir import INTERNAL_DOMAIN, Graph, Node, Value, dtypes, made_by, origin, rewrite
from ort_ops.ops.weight_copies import JOIN_THREE, NARROW, SPLIT_THREE


def batch_copies(g: Graph) -> None:
    first, last = set[Node | None](), set[Node | None]()

    def replace(node: Node) -> Sequence[Value] | None:
        if node.domain:
            return None
        found = _split_gradient(node) if node.op_type == "Split" else _copied_weight(node)
        if found is not None:
            (last if node.op_type == "Split" else first).add(found[0].producer)
        return found

    rewrite(g, replace)
    late: set[Value | None] = set()
    stages = {}
    for node in g.nodes:
        if not late.isdisjoint(node.reads):
            stages[node] = (4, "", 0)
        elif node in first or node in last:
            stages[node] = (1 if node in first else 3, f"{node.op_type} {node.output.dtype}", node.attribute("axis", 0))
        else:
            stages[node] = (0 if node.op_type == "Constant" else 2, "", 0)
        if stages[node][0] > 2:
            late.update(node.outputs)
    g.nodes.sort(key=stages.__getitem__)


def _weight(value: Value | None) -> Value | None:
    source = None if value is None else origin(value)
    is_weight = source is not None and source in source.builder.initializers and source.dtype == dtypes.FLOAT
    return source if is_weight else None


def _outer_axis(node: Node, tensor: Value) -> int | None:
    """The node's axis as -1 or 0, if it is one of those."""
    axis, rank = node.attribute("axis"), tensor.rank
    return None if not rank else -1 if axis % rank == rank - 1 else 0 if axis % rank == 0 else None


def _copied_weight(node: Node) -> Sequence[Value] | None:
    g, dtype = node.builder, node.output.dtype
    if node.op_type == "Concat":
        parts = [weight for value in node.inputs if (weight := _weight(value)) is not None]
        axis = _outer_axis(node, node.output)
        fits = len(parts) == len(node.inputs) == 3 and len({part.shape for part in parts}) == 1 and axis is not None
        return JOIN_THREE(g.constant(0, dtype), *parts, axis=axis) if fits else None
    if node.op_type != "Cast" or dtype not in dtypes.HALVES:
        return None
    join = made_by(node.input(0), "JoinThree", domain=INTERNAL_DOMAIN)
    if join and node.input(0).dtype == dtypes.FLOAT and all(_weight(part) is part for part in join.inputs[1:]):
        return JOIN_THREE(g.constant(0, dtype), *join.inputs[1:], axis=join.attribute("axis"))
    weight = _weight(node.input(0))
    return None if weight is None else NARROW(g.constant(0, dtype), weight)


def _split_gradient(node: Node) -> Sequence[Value] | None:
    whole, source = node.input(0), origin(node.input(0)).producer
    if source is None or not source.is_a("LinearGrad", domain=INTERNAL_DOMAIN):
        return None
    axis, shapes = _outer_axis(node, whole), {output.shape for output in node.outputs}
    fits = len(node.outputs) == 3 and len(shapes) == 1 and None not in shapes and axis is not None
    return SPLIT_THREE(whole, axis=axis) if fits else None
