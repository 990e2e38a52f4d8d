"""Finds smooth L1 and Huber losses.

They are spelled in many ways, so the two branches of a Where are read as polynomials in |x - y|, and
their coefficients decide.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import Polynomial

from ort_ops.graph import contents, dims, dtypes, idioms
from ort_ops.graph.export import WEIGHT_MARK
from ort_ops.graph.value import Node, Value
from ort_ops.ops import smooth_l1_loss
from ort_ops.passes.fuse.match import Match, source

_DEEPEST_FORMULA = 8
# How far rounding alone can move a product of a few constants.
_ROUNDING = {dtypes.DOUBLE: 1e-6, dtypes.FLOAT: 1e-6, dtypes.DataType.FLOAT16: 2e-3, dtypes.DataType.BFLOAT16: 2e-2}


def _number(value: Value, rank: int) -> float | None:
    """The value of a constant that holds one number, and whose shape cannot broadcast a result of this rank."""
    g, tensor = value.builder, value.builder.initializers.get(value)
    if value.known is None and (cast := source(value, "Cast", "CastLike")) and value.dtype in dtypes.FLOATS:
        return _number(cast.input(0), rank)
    if value.known is None or value.known.size != 1 or value.known.ndim > rank:
        return None
    is_weight = tensor is not None and WEIGHT_MARK in g.initializers[value].metadata_props
    return (
        None
        if is_weight or (value.known.dtype == object and contents.integers(value) is None)
        else float(value.known.item())
    )


def _same(a: Value, b: Value) -> bool:
    """Whether two values are one, or the same subtraction written twice."""
    first, second = source(a, "Sub"), source(b, "Sub")
    return a is b or (first is not None and second is not None and first.inputs == second.inputs)


def _polynomial(value: Value, diff: Value, depth: int = 0) -> tuple[Polynomial, bool] | None:
    """The value as a polynomial in |diff|, and whether that is still to be multiplied by the sign of diff."""
    if _same(value, diff):
        return Polynomial([0, 1]), True
    if (number := _number(value, diff.rank or 0)) is not None:
        return Polynomial([number]), False
    node = source(value, "Abs", "Add", "Sub", "Mul", "Div", "Pow", "Neg", "Reciprocal")
    if node is None or depth > _DEEPEST_FORMULA:
        return None
    if node.op_type == "Abs":
        return (Polynomial([0, 1]), False) if _same(node.input(0), diff) else None
    operands = [_polynomial(node.input(index), diff, depth + 1) for index in range(len(node.inputs))]
    if operands[0] is None or operands[-1] is None:
        return None
    (a, a_signed), (b, b_signed) = operands[0], operands[-1]
    constant = b.coef[0] if b.degree() == 0 and not b_signed else 0
    match node.op_type:
        case "Neg":
            return -a, a_signed
        case "Add" | "Sub" if a_signed == b_signed:
            return (a + b if node.op_type == "Add" else a - b), a_signed
        case "Mul":
            return a * b, a_signed != b_signed
        case "Div" if constant:
            return a / constant, a_signed
        case "Reciprocal" if constant:
            return Polynomial([1 / constant]), False
        case "Pow" if constant == 2:
            return a * a, False
    return None


@dataclass(frozen=True)
class _Loss:
    """`scale` times smooth L1 of `diff`, element by element."""

    diff: Value
    beta: float
    scale: float

    @property
    def summary(self) -> str:
        scaled = "" if self.scale == 1 else f", times {self.scale:g}"
        return f"SmoothL1Loss with beta {self.beta:g}{scaled}"

    def operands(self) -> list[Value]:
        node = source(self.diff, "Sub")
        if node is None:
            return [self.diff, idioms.zeros_like(self.diff)]
        x, y = node.input(0), node.input(1)
        if x.shape is not None and x.shape == y.shape:
            return [x, y]
        return [x.builder.Expand(x, idioms.shape_of(y)), x.builder.Expand(y, idioms.shape_of(x))]

    def of_rows(self, x: Value, y: Value) -> Value:
        loss = smooth_l1_loss(x, y, sigma=self.beta**-0.5)
        return loss if self.scale == 1 else loss * self.scale

    def elementwise(self) -> Value:
        x, y = self.operands()
        return idioms.reshape_like(self.of_rows(x.reshape(-1, 1), y.reshape(-1, 1)), x)

    def reduced(self, node: Node) -> Value:
        """The sum or mean of all elements."""
        g, (x, y) = node.builder, self.operands()
        total = self.of_rows(g.Flatten(x, axis=1), g.Flatten(y, axis=1)).sum()
        total = total / g.Size(x).astype(total) if node.op_type == "ReduceMean" else total
        return total.reshape([1] * (node.output.rank or 0))


def _loss(where: Node | None) -> _Loss | None:
    if where is None or where.output.dtype not in dtypes.FLOATS:
        return None
    test = source(where.input(0), "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
    if test is None:
        return None
    small, large = test.inputs if test.op_type.startswith("Less") else test.inputs[::-1]
    for size, bound, near, far in ((small, large, 1, 2), (large, small, 2, 1)):
        if (magnitude := source(size, "Abs")) and bound is not None:
            diff = magnitude.input(0)
            limit, quadratic, linear = (
                _polynomial(each, diff) for each in (bound, where.input(near), where.input(far))
            )
            if limit and quadratic and linear and not (limit[1] or quadratic[1] or linear[1]):
                return _from_coefficients(diff, *(each[0].trim().coef for each in (limit, quadratic, linear)))
    return None


def _from_coefficients(diff: Value, limit: np.ndarray, quadratic: np.ndarray, linear: np.ndarray) -> _Loss | None:
    if (len(limit), len(quadratic), len(linear)) != (1, 3, 2) or not 0 < limit[0] < math.inf or diff.dtype is None:
        return None
    if (sub := source(diff, "Sub")) and dims.shapes_differ(sub.input(0).shape, sub.input(1).shape):
        return None  # broadcasting first would cost more than fusing saves
    beta, scale = float(limit[0]), float(linear[1])
    expected = [0, 0, 0.5 * scale / beta, -0.5 * scale * beta]
    if not np.allclose([*quadratic, linear[0]], expected, rtol=_ROUNDING[diff.dtype], atol=0):
        return None
    return _Loss(diff, beta, scale)


def _reduces_everything(node: Node) -> bool:
    axes, rank = node.optional(1), node.input(0).rank
    if not rank or node.attribute("noop_with_empty_axes"):
        return False
    return axes is None or {axis % rank for axis in contents.integers(axes) or ()} == set(range(rank))


def find(node: Node) -> Match | None:
    if node.op_type == "Where" and (loss := _loss(node)):
        return Match(loss.summary, loss.elementwise)
    # The sum of a row of halves could overflow where their mean does not.
    if (
        node.op_type in ("ReduceSum", "ReduceMean")
        and node.output.dtype not in dtypes.HALVES
        and _reduces_everything(node)
    ):
        whole = _loss(source(node.input(0), "Where"))
        if whole is not None:
            return Match(
                f"the {node.op_type.removeprefix('Reduce').lower()} of {whole.summary}", lambda: whole.reduced(node)
            )
    return None
