"""Dropout as it behaves in training. ONNX Runtime's own cannot resume its random stream, and may be optimised away."""

from ort_ops.ir import Node, Value, dtypes, idioms
from ort_ops.ops.seeded_dropout import SEEDED_DROPOUT, draw_keys, kept


def dropout(node: Node, step: Value, seed: int, stream: int) -> list[Value]:
    """The output, and the mask if the node has one. They are a pure function of seed, stream, step and position."""
    g, x, given, keys = node.builder, node.input(0), node.optional(1), draw_keys(seed, stream)
    if given is None or given.known is not None:
        ratio = g.constant(0.5 if given is None else given.known, dtypes.DOUBLE).reshape()
    else:
        ratio = idioms.scalar(given.astype(dtypes.DOUBLE))
    y = SEEDED_DROPOUT(x, step, ratio, keys=keys, name=node.name)[0]
    return [y, kept(x, step, ratio, keys)] if len(node.outputs) > 1 else [y]
