"""Dropout and BatchNormalization as they behave in training.

Both are spelled out in plain arithmetic: ONNX Runtime's Dropout cannot resume its random stream and
may be optimised away, and its BatchNormalization keeps a biased running variance.
"""

import numpy as np

from ort_ops.graph import dtypes, idioms
from ort_ops.graph.value import Node, Value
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


def batch_norm(node: Node, running_mean: Value, running_var: Value) -> tuple[Value, Value, Value]:
    """The output from the batch's statistics, and the next running mean and unbiased variance."""
    g, x = node.builder, idioms.widen(node.input(0))
    rank = idioms.static_rank(x)
    axes = [0, *range(2, rank)]

    def per_channel(vector: Value) -> Value:
        return vector.astype(x).reshape(-1, *[1] * (rank - 2))

    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    variance = (centred * centred).mean(axes, keepdims=True)
    gain = per_channel(node.input(1)) / g.Sqrt(variance + node.attribute("epsilon"))
    output = (centred * gain + per_channel(node.input(2))).astype(node.input(0))

    # The attribute is a float32; its shortest decimal is the number that was meant.
    rate = 1 - float(str(np.float32(node.attribute("momentum"))))
    count = idioms.product(g.vector(idioms.size_of(x, 0), idioms.shape_of(x, 2))).astype(x)

    def moved(running: Value, found: Value, defined: Value) -> Value:
        return g.Where(defined, running + (found.reshape(-1).astype(running) - running) * rate, running)

    unbiased = variance * (count / (count - 1))
    return output, moved(running_mean, mean, count > 0), moved(running_var, unbiased, count > 1)
