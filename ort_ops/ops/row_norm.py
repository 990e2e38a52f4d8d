"""RowNorm: LayerNorm or RMSNorm over the last axis, of a tensor or of its sum with a residual."""

from typing import Any

import numpy as np

from ort_ops.ir import Gradients, Node, Value, define, idioms, rule
from ort_ops.ir.operator import INTERNAL_DOMAIN, Port, check_rank, check_same_shape
from ort_ops.ops.row_softmax import as_matrix

_WIDE = ("wide",)
_ATTRIBUTES = {"epsilon": float(np.float32(1e-5)), "centred": 1}


def _check(x: Any, scale: Any, bias: Any, residual: Any, **_: Any) -> None:
    check_rank("X", x, 1, or_more=True)
    check_same_shape("Scale", scale, "a row", x.shape and x.shape[-1:])
    check_same_shape("Bias", bias, "a row", x.shape and x.shape[-1:])
    check_same_shape("Residual", residual, "X", x.shape)


def _check_grad(d_y: Any, x: Any, scale: Any, d_sum: Any, **_: Any) -> None:
    _check(x, scale, None, None)
    check_same_shape("dY", d_y, "X", x.shape)
    check_same_shape("dSum", d_sum, "X", x.shape)


# The formulas serve arrays and graph values alike.
def _mean(x: Any) -> Any:
    return x.mean(-1, keepdims=True)


def _standardised(x: Any, epsilon: float, centred: int) -> tuple[Any, Any]:
    deviation = x - _mean(x) if centred else x
    variance = _mean(deviation * deviation) + epsilon
    inverse = 1 / (x.builder.Sqrt(variance) if isinstance(x, Value) else np.sqrt(variance))
    return deviation * inverse, inverse


def _normalised(x: Any, scale: Any, bias: Any, **attributes: Any) -> Any:
    y = _standardised(x, **attributes)[0] * scale
    return y if bias is None else y + bias


def _gradients(d_y: Any, x: Any, scale: Any, d_sum: Any, epsilon: float, centred: int) -> list[Any]:
    """From matrices."""
    (standard, inverse), scaled = _standardised(x, epsilon, centred), d_y * scale
    d_x = ((scaled - _mean(scaled) if centred else scaled) - standard * _mean(scaled * standard)) * inverse
    return [d_x if d_sum is None else d_x + d_sum, (d_y * standard).sum(0), d_y.sum(0)]


def _reference(x: np.ndarray, scale: Any, bias: Any, residual: Any, **attributes: Any) -> list[np.ndarray]:
    total = x if residual is None else x + residual
    return [_normalised(total, scale, bias, **attributes), total]


def _reference_grad(d_y: Any, x: np.ndarray, scale: Any, d_sum: Any, **attributes: Any) -> list[np.ndarray]:
    d_y, rows, d_sum = (
        None if a is None else a.reshape(int(np.prod(x.shape[:-1])), len(scale)) for a in (d_y, x, d_sum)
    )
    d_x, *sums = _gradients(d_y, rows, scale, d_sum, **attributes)
    return [d_x.reshape(x.shape), *sums]


def _decompose(x: Value, scale: Value, bias: Any, residual: Any, **attributes: Any) -> list[Value]:
    total = x if residual is None else (idioms.widen(x) + idioms.widen(residual)).astype(x)
    return [idioms.reshape_like(_normalised(as_matrix(total), scale, bias, **attributes), x), total]


def _decompose_grad(d_y: Value, x: Value, scale: Value, d_sum: Any, **attributes: Any) -> list[Value]:
    added = None if d_sum is None else as_matrix(d_sum)
    d_x, *sums = _gradients(as_matrix(d_y), as_matrix(x), scale, added, **attributes)
    return [idioms.reshape_like(d_x, x), *sums]


ROW_NORM = define(
    "RowNorm",
    INTERNAL_DOMAIN,
    inputs=(Port("X"), Port("Scale", types=_WIDE), Port("Bias", True, _WIDE), Port("Residual", optional=True)),
    outputs=(Port("Y"), Port("Sum", optional=True)),
    attributes=_ATTRIBUTES,
    check=_check,
    shapes=lambda x, *_, **__: [x.shape, x.shape],
    reference=_reference,
    decompose=_decompose,
    autocast="follows",
)

ROW_NORM_GRAD = define(
    "RowNormGrad",
    INTERNAL_DOMAIN,
    inputs=(Port("dY"), Port("X"), Port("Scale", types=_WIDE), Port("dSum", optional=True)),
    outputs=(Port("dX", optional=True), Port("dScale", True, _WIDE), Port("dBias", True, _WIDE)),
    attributes=_ATTRIBUTES,
    check=_check_grad,
    shapes=lambda d_y, x, scale, d_sum, **_: [x.shape, scale.shape, scale.shape],
    reference=_reference_grad,
    decompose=_decompose_grad,
)


@rule("RowNorm", INTERNAL_DOMAIN)
def _gradient(node: Node, d_y: Value | None, d_sum: Value | None) -> Gradients:
    if d_y is None:
        return [d_sum, None, None, d_sum]
    (x, scale, _, residual), attributes = ROW_NORM.arguments(node)
    total = x if residual is None else node.outputs[1]
    d_x, d_scale, d_bias = ROW_NORM_GRAD(d_y, total, scale, d_sum, name=f"{node.name}_grad", **attributes)
    return [d_x, d_scale, d_bias, d_x]
