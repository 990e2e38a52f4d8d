"""SumOfSquares: a gradient's squared norm in float64, which also tells whether the gradient is finite."""

import numpy as np

from ort_ops.ir import INTERNAL_DOMAIN, Port, Value, define, dtypes

_WIDEST_CONCAT = 32  # that ONNX Runtime allows in a CUDA graph


def sums_of_squares(values: list[Value]) -> Value:
    """A float64 vector with an entry for each value."""
    g, parts = values[0].builder, [SUM_OF_SQUARES(value)[0] for value in values]
    while len(parts) > 1:
        parts = [g.Concat(*parts[at : at + _WIDEST_CONCAT], axis=0) for at in range(0, len(parts), _WIDEST_CONCAT)]
    return parts[0]


def _decompose(x: Value) -> list[Value]:
    flat = x.builder.Concat(x.astype(dtypes.DOUBLE).reshape(-1), np.zeros(1), axis=0)  # CUDA cannot reduce nothing
    return [(flat * flat).sum(keepdims=True)]


SUM_OF_SQUARES = define(
    "SumOfSquares",
    INTERNAL_DOMAIN,
    inputs=(Port("X"),),
    outputs=(Port("Sum", types=("float64",)),),
    check=lambda x: None,
    shapes=lambda x: [(1,)],
    reference=lambda x: [np.square(x).sum().reshape(1)],
    decompose=_decompose,
    repeats=True,
)
