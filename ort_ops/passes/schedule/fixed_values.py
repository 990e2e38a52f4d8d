"""Finds what the shapes of a batch decide, and what depends on its data."""

from collections.abc import Sequence

from ort_ops.ir import Graph, dtypes
from ort_ops.ir.exact_shapes import has_shape
from ort_ops.ir.value import Node, Value, content_reads
from ort_ops.passes.specialise.size_inputs import PREFIX


def is_repeatable(node: Node) -> bool:
    """Whether running the node again is known to give the same result."""
    return node.traits.is_pure and not node.aliased and all(value.container is None for value in node.outputs)


def _sizing_inputs(node: Node) -> Sequence[Value | None]:
    """The inputs whose contents may decide the shapes of the outputs."""
    if (operator := node.operator) is None:
        return [value for value in map(node.optional, node.traits.sizing) if value is not None]
    if all(map(has_shape, node.outputs)):
        return []
    # Each inference names the sizes that it cannot tell from the inputs' shapes afresh.
    inputs, attributes = operator.arguments(node)
    first, second = (list(operator.shapes(*inputs, **attributes)) for _ in range(2))
    if first == second and all(value is None or value.shape is not None for value in inputs):
        return []
    ports = zip(inputs, operator.inputs, strict=True)
    chosen = [value for value, port in ports if operator.sized_by is None or port.name in operator.sized_by]
    return [value for value in chosen if value is not None and value.dtype not in dtypes.FLOATS]


def varying(g: Graph, nodes: Sequence[Node]) -> set[Value | None]:
    """The values whose contents may differ between two runs on inputs of the same shapes."""
    found: set[Value | None] = {value for value in g.inputs.values() if not str(value.name).startswith(PREFIX)}
    for node in nodes:
        if not is_repeatable(node) or not found.isdisjoint(content_reads(node)):
            found.update(node.outputs)
    return found


def obstacle(g: Graph, nodes: Sequence[Node]) -> Node | None:
    """The first node that may do other work in two runs on inputs of the same shapes."""
    changing = varying(g, nodes)
    return next((n for n in nodes if not is_repeatable(n) or not changing.isdisjoint(_sizing_inputs(n))), None)
