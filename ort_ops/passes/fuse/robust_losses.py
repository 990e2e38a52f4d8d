"""Finds smooth L1 and Huber losses.

They are spelled in many ways, so the two branches of a Where are read as polynomials in |x - y|, and
their coefficients decide.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ort_ops.ir import Node, Results, Value, contents, dims, dtypes, idioms, made_by, origin, pattern
from ort_ops.ir.formulas import Formula, formula, op
from ort_ops.ir.graph import Remark
from ort_ops.ops import smooth_l1_loss
from ort_ops.passes import polynomials

_DEEPEST_FORMULA = 8
# How far rounding alone can move a product of a few constants.
_ROUNDING = {dtypes.DOUBLE: 1e-6, dtypes.FLOAT: 1e-6, dtypes.DataType.FLOAT16: 2e-3, dtypes.DataType.BFLOAT16: 2e-2}


def _same(a: Value, b: Value) -> bool:
    """Whether two values are one, or the same subtraction written twice."""
    first, second = made_by(a, "Sub"), made_by(b, "Sub")
    return origin(a) is origin(b) or (first is not None and second is not None and first.inputs == second.inputs)


def _coefficients(value: Value, diff: Value) -> dict[int, float] | None:
    """Those of the value as a polynomial in |diff|, by power, if the sign of diff does not matter to it."""

    def unknown(each: Value) -> polynomials.Polynomial | None:
        size = made_by(each, "Abs")
        return polynomials.A if _same(each, diff) else polynomials.B if size and _same(size.input(0), diff) else None

    found, merged = polynomials.read(value, unknown, _DEEPEST_FORMULA), defaultdict[int, float](float)
    if found is None or any(signed % 2 for signed, _ in found):
        return None
    for powers, coefficient in found.items():
        merged[sum(powers)] += coefficient
    return {power: coefficient for power, coefficient in merged.items() if coefficient}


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
        node = made_by(self.diff, "Sub")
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


def _branches(diff: Formula, bound: Formula, near: Formula, far: Formula) -> Formula:
    size, less, greater = op.Abs(diff), op["Less", "LessOrEqual"], op["Greater", "GreaterOrEqual"]
    is_near, is_far = less(size, bound) | greater(bound, size), less(bound, size) | greater(size, bound)
    return op.Where(is_near, near, far) | op.Where(is_far, far, near)


def _loss(result: Value, diff: Value, *parts: Value) -> _Loss | None:
    # A constant of one entry can still add axes.
    if diff.dtype is None or diff.dtype not in dtypes.FLOATS or result.rank != diff.rank:
        return None
    bound, near, far = (_coefficients(each, diff) for each in parts)
    if not (bound and near and far) or (bound.keys(), near.keys(), far.keys()) != ({0}, {2}, {0, 1}):
        return None
    if (sub := made_by(diff, "Sub")) and dims.shapes_differ(sub.input(0).shape, sub.input(1).shape):
        return None  # broadcasting first would cost more than fusing saves
    beta, scale = bound[0], far[1]
    expected = [0.5 * scale / beta, -0.5 * scale * beta]
    fits = 0 < beta < math.inf and np.allclose([near[2], far[0]], expected, rtol=_ROUNDING[diff.dtype], atol=0)
    return _Loss(diff, beta, scale) if fits else None


def _reduces_everything(node: Node) -> bool:
    axes, rank = node.optional(1), node.input(0).rank
    if not rank or node.attribute("noop_with_empty_axes"):
        return False
    return axes is None or {axis % rank for axis in contents.integers(axes) or ()} == set(range(rank))


@pattern("smooth L1", _branches)
def elementwise(node: Node, diff: Value, bound: Value, near: Value, far: Value) -> Results:
    if (loss := _loss(node.output, diff, bound, near, far)) is None:
        return None
    node.builder.remarks[node] = Remark(loss.summary)
    return loss.elementwise()


@pattern("smooth L1", op["ReduceSum", "ReduceMean"](formula(_branches)).where(_reduces_everything))
def reduced(node: Node, diff: Value, bound: Value, near: Value, far: Value) -> Results:
    # The sum of a row of halves could overflow where their mean does not.
    if node.output.dtype in dtypes.HALVES or (loss := _loss(node.input(0), diff, bound, near, far)) is None:
        return None
    node.builder.remarks[node] = Remark(f"the {node.op_type.removeprefix('Reduce').lower()} of {loss.summary}")
    return loss.reduced(node)
