"""ElementwiseMul: a product whose smaller operand lines up at a chosen axis."""

from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Gradients, Node, Shape, Value, define, dims, idioms, rule
from ort_ops.ir.operator import DOMAIN, INTERNAL_DOMAIN, Port, check_same_shape
from ort_ops.ops.sum_to_shape import SUM_TO_SHAPE

__all__ = ["elementwise_mul"]


def elementwise_mul(x: Value, y: Value, *, axis: int = -1, name: str | None = None) -> Value:
    """`x * y`, with the operand of lower rank starting at `axis` of the other; -1 lines up their ends."""
    return ELEMENTWISE_MUL(x, y, axis=axis, name=name)[0]


def line_up(x: Shape, y: Shape, axis: int) -> tuple[Shape, Shape]:
    """Both shapes at the rank of the result."""
    swapped = len(x) < len(y)
    large, small = (y, x) if swapped else (x, y)
    start = len(large) - len(small) if axis == -1 else axis
    padded = (*[1] * min(start, len(large)), *small, *[1] * len(large))
    placed, sticking_out = padded[: len(large)], padded[len(large) :]
    clashes = (dims.differ(a, b) and 1 not in (a, b) for a, b in zip(large, placed, strict=True))
    if not 0 <= start <= len(large) or any(dims.differ(size, 1) for size in sticking_out) or any(clashes):
        small_name, large_name = "XY" if swapped else "YX"
        raise InputError(
            f"{small_name} has shape {dims.show(small)}, which does not line up with {large_name}'s shape, "
            f"{dims.show(large)}, at axis {axis}. Dimensions must be equal or 1."
        )
    return (placed, large) if swapped else (large, placed)


def _result_shape(x: Any, y: Any, axis: int) -> Shape | None:
    return None if x.shape is None or y.shape is None else dims.broadcast(*line_up(x.shape, y.shape, axis))


def _reference_operands(x: np.ndarray, y: np.ndarray, axis: int) -> list[np.ndarray]:
    shapes: Any = line_up(x.shape, y.shape, axis)
    return [x.reshape(shapes[0]), y.reshape(shapes[1])]


def _reference_grad(d_out: np.ndarray, x: np.ndarray, y: np.ndarray, axis: int) -> list[np.ndarray]:
    a, b = _reference_operands(x, y, axis)
    d_x, d_y = (SUM_TO_SHAPE.reference(d_out * other, np.array(own.shape))[0] for own, other in ((a, b), (b, a)))
    return [d_x.reshape(x.shape), d_y.reshape(y.shape)]


def _operands(x: Value, y: Value, axis: int) -> list[Value]:
    """Both operands, widened, in shapes that NumPy's broadcasting lines up."""
    if axis == -1:
        return [idioms.widen(x), idioms.widen(y)]
    g, x_rank, y_rank = x.builder, idioms.rank_of(x), idioms.rank_of(y)
    rank, x_start = g.Max(x_rank, y_rank), g.Where(x_rank < y_rank, g.vector(axis), 0)
    return [
        idioms.widen(operand).reshape(
            g.vector(idioms.repeated(1, start), idioms.shape_of(operand), idioms.repeated(1, rank))[:rank]
        )
        for operand, start in ((x, x_start), (y, axis - x_start))
    ]


def _decompose_grad(d_out: Value, x: Value, y: Value, axis: int) -> list[Value]:
    a, b = _operands(x, y, axis)
    return [
        idioms.reshape_like(SUM_TO_SHAPE.decompose(idioms.widen(d_out) * other, idioms.shape_of(own))[0], original)
        for own, other, original in ((a, b, x), (b, a, y))
    ]


ELEMENTWISE_MUL = define(
    "ElementwiseMul",
    DOMAIN,
    inputs=(Port("X"), Port("Y")),
    outputs=(Port("Out"),),
    attributes={"axis": -1},
    check=_result_shape,
    shapes=lambda x, y, axis: [_result_shape(x, y, axis)],
    reference=lambda x, y, axis: [np.multiply(*_reference_operands(x, y, axis))],
    decompose=lambda x, y, axis: [x.builder.Mul(*_operands(x, y, axis))],
)

ELEMENTWISE_MUL_GRAD = define(
    "ElementwiseMulGrad",
    INTERNAL_DOMAIN,
    inputs=(Port("dOut"), Port("X"), Port("Y")),
    outputs=(Port("dX", optional=True), Port("dY", optional=True)),
    attributes={"axis": -1},
    check=lambda d_out, x, y, axis: check_same_shape("dOut", d_out, "Out", _result_shape(x, y, axis)),
    shapes=lambda d_out, x, y, axis: [x.shape, y.shape],
    reference=_reference_grad,
    decompose=_decompose_grad,
)


@rule("ElementwiseMul", DOMAIN)
def _gradient(node: Node, d_out: Value) -> Gradients:
    return ELEMENTWISE_MUL_GRAD(d_out, *node.inputs, axis=node.attribute("axis"), name=f"{node.name}_grad")
