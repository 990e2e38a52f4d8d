"""RowSoftmax: Softmax or LogSoftmax over the last axis, with a gradient in one kernel."""

from typing import Any

import numpy as np

from ort_ops.ir import Gradients, Node, Value, define, idioms, rule
from ort_ops.ir.operator import INTERNAL_DOMAIN, Port, check_rank, check_same_shape


def as_matrix(x: Value) -> Value:
    """`x`, widened, as [rows, width]. ONNX Runtime ignores a negative axis when it sums an empty tensor."""
    return idioms.widen(x).reshape(idioms.product(idioms.shape_of(x, 0, -1)), idioms.size_of(x, -1))


def _check_grad(d_y: Any, y: Any, log: int) -> None:
    check_same_shape("dY", d_y, "Y", y.shape)
    check_rank("Y", y, 1, or_more=True)


def _reference(x: np.ndarray, log: int) -> list[np.ndarray]:
    shifted = x - x.max(-1, keepdims=True, initial=-np.inf)
    total = np.exp(shifted).sum(-1, keepdims=True)
    return [shifted - np.log(total) if log else np.exp(shifted) / total]


def _reference_grad(d_y: np.ndarray, y: np.ndarray, log: int) -> list[np.ndarray]:
    if log:
        return [d_y - np.exp(y) * d_y.sum(-1, keepdims=True)]
    y = np.where(np.isnan(y) & (d_y == 0), 0, y)
    return [y * (d_y - (d_y * y).sum(-1, keepdims=True))]


def _decompose(x: Value, log: int) -> list[Value]:
    return [x.builder.op("LogSoftmax" if log else "Softmax", idioms.widen(x), axis=-1)]


def _decompose_grad(d_y: Value, y: Value, log: int) -> list[Value]:
    slopes, rows = as_matrix(d_y), as_matrix(y)
    if log:
        return [idioms.reshape_like(slopes - y.builder.Exp(rows) * slopes.sum(1, keepdims=True), y)]
    # A wholly masked row is NaN, which models replace with 0. It then receives no gradient, and passes none on.
    rows = idioms.masked(rows, rows.equal(rows) | ~slopes.equal(0))
    return [idioms.reshape_like(rows * (slopes - (slopes * rows).sum(1, keepdims=True)), y)]


ROW_SOFTMAX = define(
    "RowSoftmax",
    INTERNAL_DOMAIN,
    inputs=(Port("X"),),
    outputs=(Port("Y"),),
    attributes={"log": 0},
    check=lambda x, log: check_rank("X", x, 1, or_more=True),
    reference=_reference,
    decompose=_decompose,
    autocast="follows",
)

ROW_SOFTMAX_GRAD = define(
    "RowSoftmaxGrad",
    INTERNAL_DOMAIN,
    inputs=(Port("dY"), Port("Y")),
    outputs=(Port("dX"),),
    attributes={"log": 0},
    check=_check_grad,
    shapes=lambda d_y, y, log: [y.shape],
    reference=_reference_grad,
    decompose=_decompose_grad,
)


@rule("RowSoftmax", INTERNAL_DOMAIN)
def _gradient(node: Node, d_y: Value) -> Gradients:
    return ROW_SOFTMAX_GRAD(d_y, node.output, log=node.attribute("log"), name=f"{node.name}_grad")
