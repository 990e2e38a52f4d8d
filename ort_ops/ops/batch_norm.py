"""BatchNorm over the last axis, with a residual and Relu, and the batch's statistics for it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Gradients, Node, Value, define, dtypes, idioms, origin, rule
from ort_ops.ir.operator import INTERNAL_DOMAIN, Port, check_rank, check_same_shape

EPSILON = float(np.float32(1e-5))
VECTORS = ("Scale", "Bias", "Mean", "Variance")
_SUMS = {("", "Add"), (INTERNAL_DOMAIN, "AddUp")}


def vector_ports(*names: str, optional: bool = True) -> tuple[Port, ...]:
    return tuple(Port(name, optional, ("wide",)) for name in names)


def check_vectors(name: str, x: Any, **vectors: Any) -> None:
    check_rank(name, x, 1, or_more=True)
    for label, vector in vectors.items():
        check_same_shape(label, vector, "a pixel", x.shape and x.shape[-1:])


def check_norm(x: Any, *vectors: Any, name: str = "X") -> None:
    check_vectors(name, x, **dict(zip(VECTORS, vectors, strict=True)))


def _channels(x: Value) -> Any:
    return x.shape and x.shape[-1:]


def row_count(x: Value) -> Value:
    return idioms.product(idioms.shape_of(x, 0, -1)).astype(idioms.widen(x))


def _total(x: Any) -> Any:
    """The sum for each channel. A long float32 sum would drift."""
    if isinstance(x, np.ndarray):
        return x.sum(tuple(range(x.ndim - 1)))
    return x.builder.Flatten(x.astype(dtypes.DOUBLE), axis=-1).sum(0).astype(x)


def update_rate(momentum: float) -> float:
    """The attribute is a float32; its shortest decimal is the number that was meant."""
    return 1 - float(str(np.float32(momentum)))


def _reference_statistics(x: np.ndarray, old_mean: np.ndarray, old_variance: np.ndarray, momentum: float) -> list[Any]:
    rows, rate = x.reshape(int(np.prod(x.shape[:-1])), x.shape[-1]), update_rate(momentum)
    if not len(rows):
        return [np.zeros_like(old_mean), np.zeros_like(old_mean), old_mean, old_variance]
    if len(rows) == 1:  # one value has no statistics, so the running ones stand in
        return [old_mean, old_variance] * 2
    moved = [old + (new - old) * rate for old, new in ((old_mean, rows.mean(0)), (old_variance, rows.var(0, ddof=1)))]
    return [rows.mean(0), rows.var(0), *moved]


def _decompose_statistics(x: Value, old_mean: Value, old_variance: Value, momentum: float) -> list[Value]:
    g, x, count = x.builder, idioms.widen(x), row_count(x)
    mean = _total(x) / g.Max(count, 1)
    centred = x - mean
    squares = _total(centred * centred)

    def moved(old: Value, found: Value) -> Value:
        return g.Where(count > 1, old + (found - old) * update_rate(momentum), old)

    pairs = (old_mean, mean), (old_variance, squares / g.Max(count, 1))
    used = [g.Where(count.equal(1), old, found) for old, found in pairs]
    return [*used, moved(old_mean, mean), moved(old_variance, squares / g.Max(count - 1, 1))]


BATCH_STATISTICS = define(
    "BatchStatistics",
    INTERNAL_DOMAIN,
    inputs=(Port("X"), *vector_ports("RunningMean", "RunningVariance", optional=False)),
    outputs=(*vector_ports("Mean", "Variance", optional=False), *vector_ports("NextMean", "NextVariance")),
    attributes={"momentum": 0.9},
    check=lambda x, mean, variance, momentum: check_vectors("X", x, RunningMean=mean, RunningVariance=variance),
    shapes=lambda x, mean, variance, momentum: [mean.shape] * 4,
    reference=_reference_statistics,
    decompose=_decompose_statistics,
    autocast="follows",
)

# The formulas below take arrays or values. None stands for a step that is left out.


def widened(x: Any) -> Any:
    return idioms.widen(x) if isinstance(x, Value) else x


def where_positive(test: Any, x: Any) -> Any:
    """Lets NaN through."""
    return (test.builder.Where if isinstance(test, Value) else np.where)(test <= 0, 0, x)


def _centred(x: Any, mean: Any) -> Any:
    return widened(x) if mean is None else widened(x) - mean


def _scaled(x: Any, scale: Any, variance: Any, epsilon: float) -> Any:
    if variance is None:
        return x if scale is None else x * scale
    root = variance.builder.Sqrt if isinstance(variance, Value) else np.sqrt
    return x * ((1 if scale is None else scale) / root(variance + epsilon))


def normalised(x: Any, vectors: Sequence[Any], epsilon: float) -> Any:
    scale, bias, mean, variance = vectors
    y = _scaled(_centred(x, mean), scale, variance, epsilon)
    return y if bias is None else y + bias


def through_statistics(x: Any, vectors: Sequence[Any], epsilon: float) -> Any:
    """The gradient that reaches `x` through the batch's mean and variance."""
    scale, mean, variance, d_scale, d_bias = vectors
    count = row_count(x) if isinstance(x, Value) else np.prod(x.shape[:-1])
    where: Any = x.builder.Where if isinstance(x, Value) else np.where
    shares = (where(count > 1, -each / count, 0) for each in (d_scale, d_bias))
    slope, offset = (_scaled(each, scale, variance, epsilon) for each in shares)
    return _centred(x, mean) * _scaled(slope, None, variance, epsilon) + offset


def _forward(x: Any, scale: Any, bias: Any, mean: Any, variance: Any, residual: Any, epsilon: float, relu: int) -> Any:
    y = normalised(x, (scale, bias, mean, variance), epsilon)
    y = y if residual is None else y + widened(residual)
    return [where_positive(y, y) if relu else y]


def _backward(dy: Any, more: Any, x: Any, y: Any, *vectors: Any, epsilon: float, relu: int, training: int) -> Any:
    scale, _, mean, variance = vectors
    dy = widened(dy) if more is None else widened(dy) + widened(more)
    if relu:
        dy = where_positive(normalised(x, vectors, epsilon) if y is None else widened(y), dy)
    d_x, d_bias = _scaled(dy, scale, variance, epsilon), _total(dy)
    d_scale = _scaled(_total(dy * _centred(dy * 0 if x is None else x, mean)), None, variance, epsilon)
    if training:
        d_x = d_x + through_statistics(x, (scale, mean, variance, d_scale, d_bias), epsilon)
    return [d_x, d_scale, d_bias, dy]


def _check(x: Any, *others: Any, epsilon: float, relu: int) -> None:
    check_norm(x, *others[:4])
    check_same_shape("Residual", others[4], "X", x.shape)


def _check_grad(dy: Any, more: Any, x: Any, y: Any, *vectors: Any, epsilon: float, relu: int, training: int) -> None:
    check_norm(dy, *vectors, name="dY")
    for name, tensor in (("dYMore", more), ("X", x), ("Y", y)):
        check_same_shape(name, tensor, "dY", dy.shape)
    if x is None and (training or (relu and y is None)):
        raise InputError("X is required, but missing.")


BATCH_NORM = define(
    "BatchNorm",
    INTERNAL_DOMAIN,
    inputs=(Port("X"), *vector_ports(*VECTORS), Port("Residual", optional=True)),
    outputs=(Port("Y"),),
    attributes={"epsilon": EPSILON, "relu": 0},
    check=_check,
    reference=_forward,
    decompose=_forward,
    autocast="follows",
)

BATCH_NORM_GRAD = define(
    "BatchNormGrad",
    INTERNAL_DOMAIN,
    inputs=(Port("dY"), *(Port(name, optional=True) for name in ("dYMore", "X", "Y")), *vector_ports(*VECTORS)),
    outputs=(Port("dX", optional=True), *vector_ports("dScale", "dBias"), Port("dResidual", optional=True)),
    attributes={"epsilon": EPSILON, "relu": 0, "training": 0},
    check=_check_grad,
    shapes=lambda dy, *others, **attributes: [dy.shape, _channels(dy), _channels(dy), dy.shape],
    reference=_backward,
    decompose=_backward,
    autocast="follows",
)


def addends(dy: Value) -> tuple[Value, Value | None]:
    """The two terms of a gradient that is a sum, which saves a pass to add them; else the gradient and None."""
    node = origin(dy).producer
    if node is None or (node.domain, node.op_type) not in _SUMS or len(node.inputs) != 2 or dy.shape is None:
        return dy, None
    first, second = node.input(0), node.input(1)
    return (first, second) if first.shape == second.shape == dy.shape else (dy, None)


def uses_own_statistics(node: Node) -> bool:
    """Whether inputs 3 and 4 are the mean and variance of input 0, and nobody can ask for their gradients by name."""
    found = [origin(value) for value in node.inputs[3:5] if value is not None]
    source = found[0].producer if found else None
    if source is None or (source.domain, source.op_type) != (INTERNAL_DOMAIN, BATCH_STATISTICS.name):
        return False
    is_same = origin(source.input(0)) is origin(node.input(0))
    return is_same and found == source.outputs[:2] and all(value.name is None for value in found)


@rule("BatchNorm", INTERNAL_DOMAIN)
def _gradient(node: Node, dy: Value) -> Gradients:
    (x, *vectors, residual), attributes = BATCH_NORM.arguments(node)
    training = uses_own_statistics(node)
    if not training and any(node.wanted[3:5]):
        return NotImplemented
    # Relu's pattern is worked out again from X, unless that would be the only reason to keep X.
    keeps_x = training or (len(node.wanted) > 1 and node.wanted[1])
    y = node.output if attributes["relu"] and (residual is not None or not keeps_x) else None
    terms, attributes["training"] = addends(dy), int(training)
    inputs = (*terms, x if keeps_x else None, y, *vectors)
    d_x, d_scale, d_bias, masked = BATCH_NORM_GRAD(*inputs, name=f"{node.name}_grad", **attributes)
    if not attributes["relu"] and terms[1] is None:
        masked = dy
    only_shifts = vectors[0] is None and vectors[3] is None
    return [masked if only_shifts else d_x, d_scale, d_bias, None, None, masked]
