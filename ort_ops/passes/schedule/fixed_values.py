"""Finds the values of a step that the shapes of its batch decide, so that they are computed once for each shape."""

from collections.abc import Sequence

import numpy as np

from ort_ops.ir import Graph, contents, dtypes, idioms, rewrite
from ort_ops.ir.value import Node, Value, content_reads

# What ONNX Runtime can hand to NumPy, which lacks bfloat16 and the narrower types.
_FETCHABLE = {dtypes.parse(np.dtype(code)) for code in "bool i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split()}


def is_repeatable(node: Node) -> bool:
    """Whether running the node again is known to give the same result."""
    return node.traits.is_pure and not node.aliased and all(value.container is None for value in node.outputs)


def _sizing_inputs(node: Node) -> Sequence[Value | None]:
    """The inputs whose contents may decide the shapes of the outputs."""
    if (operator := node.operator) is None:
        return [value for value in map(node.optional, node.traits.sizing) if value is not None]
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
    found: set[Value | None] = set(g.inputs.values())
    for node in nodes:
        if not is_repeatable(node) or not found.isdisjoint(content_reads(node)):
            found.update(node.outputs)
    return found


def obstacle(g: Graph, nodes: Sequence[Node]) -> Node | None:
    """The first node that may do other work in two runs on inputs of the same shapes."""
    changing = varying(g, nodes)
    return next((n for n in nodes if not is_repeatable(n) or not changing.isdisjoint(_sizing_inputs(n))), None)


def _is_small(value: Value) -> bool:
    return value.dtype is not None and contents.entries(value) is not None


def fixed_reads(g: Graph, nodes: Sequence[Node]) -> list[tuple[Node, int]]:
    """Each place where a small value that is computed from shapes and constants alone meets the rest of the graph.

    Holds for nodes that have no `obstacle`.
    """
    constant = {value for value in g.initializers if _is_small(value)}
    fixed: set[Value | None] = {None, *constant}
    places = []
    for node in nodes:
        is_bounded = not (node.traits.grows or node.is_a("Constant")) or _is_small(node.output)
        is_fetchable = all(output.dtype in _FETCHABLE for output in node.outputs)
        if not node.domain and is_bounded and is_fetchable and fixed.issuperset(content_reads(node)):
            fixed.update(node.outputs)
            if node.op_type == "Constant":
                constant.add(node.output)
        else:
            read = enumerate(node.inputs)
            places += [(node, index) for index, v in read if v is not None and v in fixed and v not in constant]
    return places


def flatten_lookups(g: Graph) -> None:
    """Turn GatherND at indices that follow from shapes, as in exported masks, into Gather.

    ONNX Runtime's GatherND talks to the host, which a CUDA graph cannot.
    """
    changing = varying(g, g.nodes)

    def replace(node: Node) -> Sequence[Value] | None:
        if not node.is_a("GatherND") or node.attribute("batch_dims") or node.input(1) in changing:
            return None
        data, indices = node.input(0), node.input(1)
        if not dtypes.is_exact(data.dtype) or not indices.shape or indices.shape[-1] != data.rank:
            return None
        position = g.constant(0)
        for axis in range(data.rank or 0):
            size, index = idioms.scalar(idioms.size_of(data, axis)), indices[..., axis]
            position = position * size + g.Where(index < 0, index + size, index)
        return [data.reshape(-1)[position]]

    rewrite(g, replace)
