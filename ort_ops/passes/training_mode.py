"""Dropout and BatchNormalization as they behave in training.

Both are spelled out in plain arithmetic: ONNX Runtime's Dropout cannot resume its random stream and
may be optimised away, and its BatchNormalization keeps a biased running variance.
"""

import numpy as np

from ort_ops.graph import dtypes, idioms
from ort_ops.graph.value import Node, Value

_PRIME = 2**31 - 1  # squares of residues fit int64
_ROUNDS = 3


def _scramble(x: Value, keys: list[Value]) -> Value:
    """A polynomial of high degree modulo a prime, whose values at consecutive integers look independent."""
    x = x + keys[0]
    for key in keys[1:]:
        x = x.builder.Mod(x * x + key, _PRIME)
    return x


def random_integers(like: Value, step: Value, seed: int, stream: int) -> Value:
    """Uniform integers below 2^31 - 1 in the shape of `like`: a pure function of seed, stream, step and position."""
    g = like.builder
    drawn = np.random.SeedSequence([seed, stream]).generate_state((_ROUNDS + 1) ** 2) >> 3
    keys = _scramble(step, [g.constant(row, dtypes.INT64) for row in drawn.reshape(_ROUNDS + 1, -1)])
    keys = g.Mod(keys, 2**29)  # leaves room for 2^31 positions before the first square overflows
    return _scramble(idioms.positions(like), [keys[index] for index in range(_ROUNDS + 1)])


def dropout(node: Node, step: Value, seed: int, stream: int) -> list[Value]:
    """The output and the mask. The gradient reads the same mask, being that of a product."""
    g, x, given = node.builder, node.input(0), node.optional(1)
    ratio = g.constant(0.5, dtypes.DOUBLE) if given is None else given.astype(dtypes.DOUBLE)
    keep = random_integers(x, step, seed, stream) >= (ratio * _PRIME).astype(dtypes.INT64)
    scale = g.Where(ratio < 1, 1 / (1 - ratio), 0)
    return [x * (keep.astype(x) * scale.astype(x)), keep]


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
