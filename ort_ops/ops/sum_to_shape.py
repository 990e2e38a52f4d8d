"""SumToShape: undoes broadcasting, and so ends the gradient of every operator that broadcasts."""

from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Gradients, Node, Shape, Value, contents, define, dims, dtypes, idioms, rule
from ort_ops.ir.operator import INTERNAL_DOMAIN, Port, check_rank


def sum_to_shape(x: Value, shape: Value) -> Value:
    """Sum over the axes along which `shape` broadcasts to the shape of `x`."""
    wanted = _target(shape)
    if x.shape is not None and wanted is not None and x.shape == (*[1] * (len(x.shape) - len(wanted)), *wanted):
        return x.reshape(shape)
    return SUM_TO_SHAPE(x, shape)[0]


def unbroadcast(gradient: Value, operand: Value) -> Value:
    """The gradient of an operand, from its gradient at the broadcast shape."""
    return sum_to_shape(gradient, idioms.shape_of(operand))


def _target(shape: Value) -> Shape | None:
    sizes = contents.entries(shape)
    return None if sizes is None else tuple(dims.fresh() if size is None else size for size in sizes)


def _check(x: Any, shape: Any) -> None:
    check_rank("Shape", shape, 1)
    wanted = _target(shape) if isinstance(shape, Value) else tuple(shape.tolist())
    if x.shape is None or wanted is None:
        return
    pairs = zip(reversed(x.shape), reversed(wanted), strict=False)
    if len(wanted) > len(x.shape) or any(dims.differ(size, kept) and kept != 1 for size, kept in pairs):
        raise InputError(f"X has shape {dims.show(x.shape)}, which Shape, {dims.show(wanted)}, does not broadcast to.")


def _reference(x: np.ndarray, shape: np.ndarray) -> list[np.ndarray]:
    padded = [1] * (x.ndim - len(shape)) + shape.tolist()
    return [x.sum(axis=tuple(axis for axis, size in enumerate(padded) if size == 1)).reshape(shape.tolist())]


def _decompose(x: Value, shape: Value) -> list[Value]:
    g, wanted = x.builder, _target(shape)
    if wanted == x.shape and wanted is not None:
        return [x]
    padded = g.vector(idioms.repeated(1, idioms.rank_of(x) - idioms.shape_of(shape)), shape)
    sizes = _target(padded)
    is_summed = padded.equal(1)
    axes: Any = g.NonZero(is_summed)[0]
    if (known := contents.integers(is_summed)) is not None:
        axes = [axis for axis, summed in enumerate(known) if summed]
    if (
        sizes
        and x.shape
        and all(isinstance(kept, int) or kept == size for kept, size in zip(sizes, x.shape, strict=True))
    ):
        axes = [axis for axis, kept in enumerate(sizes) if kept == 1]
    total = g.ReduceSum(x.astype(dtypes.DOUBLE), axes, noop_with_empty_axes=1)  # a long float32 ReduceSum drifts
    return [total.reshape(shape)]


SUM_TO_SHAPE = define(
    "SumToShape",
    INTERNAL_DOMAIN,
    inputs=(Port("X"), Port("Shape", types=("int64",))),
    outputs=(Port("Out"),),
    check=_check,
    shapes=lambda x, shape: [_target(shape)],
    reference=_reference,
    decompose=_decompose,
)


@rule("SumToShape", INTERNAL_DOMAIN)
def _gradient(node: Node, d_out: Value) -> Gradients:
    return [idioms.expand(idioms.widen(d_out), idioms.shape_of(node.input(0))).astype(d_out), None]
