"""SmoothL1Loss: quadratic near zero and linear beyond, summed over each row."""

import math
from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Gradients, Node, Shape, Value, define, dims, dtypes, idioms, rule
from ort_ops.ir.operator import DOMAIN, INTERNAL_DOMAIN, Port, check_rank, check_same_shape

__all__ = ["smooth_l1_loss"]

_INPUTS = (Port("X"), Port("Y"), Port("InsideWeight", optional=True), Port("OutsideWeight", optional=True))


def smooth_l1_loss(
    x: Value,
    y: Value,
    inside_weight: Value | None = None,
    outside_weight: Value | None = None,
    *,
    sigma: float = 1.0,
    name: str | None = None,
) -> Value:
    """The loss of each row, as [N, 1]. It is quadratic where |x - y| < 1 / sigma², PyTorch's `beta`."""
    return SMOOTH_L1_LOSS(x, y, inside_weight, outside_weight, sigma=sigma, name=name)[0]


def _check(x: Any, y: Any, inside: Any, outside: Any, sigma: float) -> None:
    if not sigma > 0:
        raise InputError(f"sigma is {sigma:g}, but must be greater than 0.")
    check_rank("X", x, 2, or_more=True, remedy="Reshape [N] to [N, 1].")
    for port, tensor in zip(_INPUTS[1:], (y, inside, outside), strict=True):
        check_same_shape(port.name, tensor, "X", x.shape)


def _row_shape(x: Any) -> Shape:
    return (dims.fresh() if x.shape is None else x.shape[0], 1)


def _check_grad(d_out: Any, x: Any, *others: Any, sigma: float) -> None:
    _check(x, *others, sigma=sigma)  # type: ignore[misc]
    check_same_shape("dOut", d_out, "Out", _row_shape(x))


def _weighted(weight: Any, value: Any) -> Any:
    return value if weight is None else weight * value


def _reference(x: np.ndarray, y: np.ndarray, inside: Any, outside: Any, sigma: float) -> list[np.ndarray]:
    diff = _weighted(inside, x - y)
    term = np.where(np.abs(diff) < sigma**-2, 0.5 * (sigma * diff) ** 2, np.abs(diff) - 0.5 * sigma**-2)
    return [_weighted(outside, term).sum(axis=tuple(range(1, x.ndim)))[:, None], diff]


def _reference_grad(
    d_out: np.ndarray, x: np.ndarray, y: np.ndarray, inside: Any, outside: Any, sigma: float
) -> list[np.ndarray]:
    diff = _weighted(inside, x - y)
    slope = np.where(np.abs(diff) < sigma**-2, sigma**2 * diff, np.sign(diff))
    d_x = _weighted(inside, _weighted(outside, d_out.reshape(len(x), *[1] * (x.ndim - 1)) * slope))
    return [d_x, -d_x]


def _is_plain_l1(diff: Value, sigma: float) -> bool:
    return math.isinf(sigma) or (diff.dtype != dtypes.DOUBLE and sigma**2 > float(np.finfo(np.float32).max))


def _term(diff: Value, sigma: float) -> Value:
    size = abs(diff)
    if _is_plain_l1(diff, sigma):
        return size
    scaled = diff * sigma
    return diff.builder.Where(size < sigma**-2, scaled * scaled * 0.5, size - 0.5 * sigma**-2)


def _slope(diff: Value, sigma: float) -> Value:
    # NaN fails both tests and reaches the product; Sign alone would drop it.
    g = diff.builder
    if _is_plain_l1(diff, sigma):
        return g.Where(abs(diff) > 0, g.Sign(diff), diff * 0)
    return g.Where(abs(diff) >= sigma**-2, g.Sign(diff), diff * sigma**2)


def _operands(x: Value, *others: Value | None) -> list[Any]:
    """The inputs, widened, failing on unequal shapes where standard operators would broadcast."""
    checked = [
        None if other is None else idioms.require_shape(other, x, f"SmoothL1Loss: {port.name} needs X's shape")
        for port, other in zip(_INPUTS[1:], others, strict=True)
    ]
    return [idioms.widen(value) for value in (x, *checked)]


def _per_element(d_out: Value, x: Value) -> Value:
    return idioms.widen(d_out).reshape(idioms.size_of(x, 0), idioms.repeated(1, idioms.rank_of(x) - 1))


def _decompose(*inputs: Any, sigma: float) -> list[Value]:
    x, y, inside, outside = _operands(*inputs)
    diff = _weighted(inside, x - y)
    terms = x.builder.Flatten(_weighted(outside, _term(diff, sigma)), axis=1)
    return [terms.astype(dtypes.DOUBLE).sum(1, keepdims=True), diff]  # a long float32 ReduceSum drifts


def _decompose_grad(d_out: Value, *inputs: Any, sigma: float) -> list[Value]:
    x, y, inside, outside = _operands(*inputs)
    d_x = _weighted(inside, _weighted(outside, _per_element(d_out, x) * _slope(_weighted(inside, x - y), sigma)))
    return [d_x, -d_x]


SMOOTH_L1_LOSS = define(
    "SmoothL1Loss",
    DOMAIN,
    inputs=_INPUTS,
    outputs=(Port("Out"), Port("Diff", optional=True)),
    attributes={"sigma": 1.0},
    check=_check,
    shapes=lambda x, *_, sigma: [_row_shape(x), x.shape],
    reference=_reference,
    decompose=_decompose,
)

SMOOTH_L1_LOSS_GRAD = define(
    "SmoothL1LossGrad",
    INTERNAL_DOMAIN,
    inputs=(Port("dOut"), *_INPUTS),
    outputs=(Port("dX", optional=True), Port("dY", optional=True)),
    attributes={"sigma": 1.0},
    check=_check_grad,
    shapes=lambda d_out, x, *_, sigma: [x.shape, x.shape],
    reference=_reference_grad,
    decompose=_decompose_grad,
)


@rule("SmoothL1Loss", DOMAIN)
def _gradient(node: Node, d_out: Value | None, d_diff: Value | None) -> Gradients:
    inputs, attributes = SMOOTH_L1_LOSS.arguments(node)
    sigma, first = attributes["sigma"], node.input(0)
    x, y, inside, outside = (idioms.widen(value) for value in inputs)
    diff = _weighted(inside, x - y)
    d_outside, total = None, idioms.widen(d_diff)
    if d_out is not None:
        spread = _per_element(d_out, x)
        through_out = _weighted(outside, spread * _slope(diff, sigma))
        d_outside = (spread * _term(diff, sigma)).astype(first)
        total = through_out if total is None else total + through_out
    if d_diff is None:
        d_x, d_y = SMOOTH_L1_LOSS_GRAD(d_out, *inputs, sigma=sigma, name=f"{node.name}_grad")
    else:
        d_x, d_y = _weighted(inside, total).astype(first), (-_weighted(inside, total)).astype(first)
    return [d_x, d_y, (total * (x - y)).astype(first), d_outside][: len(node.inputs)]
