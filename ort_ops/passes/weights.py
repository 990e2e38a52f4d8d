"""Tells a model's weights from the constants that exporters also store as initializers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ort_ops.graph import dtypes
from ort_ops.graph.builder import Builder
from ort_ops.graph.export import WEIGHT_MARK
from ort_ops.graph.value import Node, Value

# Float inputs that configure an operator, or hold its statistics.
_SETTINGS = {
    "BatchNormalization": (3, 4),
    "Clip": (1, 2),
    "DequantizeLinear": (1, 2),
    "Dropout": (1,),
    "MatMulNBits": (2, 3),
    "OneHot": (1, 2),
    "Pad": (2,),
    "Pow": (1,),
    "QuantizeLinear": (1, 2),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
    "RotaryEmbedding": (1, 2, 3),
}


def _all_nodes(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for body in node.bodies.values():
            yield from _all_nodes(body.nodes)


def trainable_initializers(g: Builder) -> list[Value]:
    """The initializers that train by default, in the model's order."""
    uses: dict[Value | None, list[tuple[Node, int]]] = defaultdict(list)
    for node in _all_nodes(g.nodes):
        for index, value in enumerate(node.inputs):
            uses[value].append((node, index))

    def is_weight(value: Value) -> bool:
        if value.dtype not in dtypes.FLOATS or not uses[value]:
            return False
        if WEIGHT_MARK in g.initializers[value].metadata_props:
            return True
        return bool(value.shape) and not any(index in _SETTINGS.get(node.op_type, ()) for node, index in uses[value])

    return list(filter(is_weight, g.initializers))
