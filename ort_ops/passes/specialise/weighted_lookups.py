"""Sums of a few weighted lookups along an axis, as in a linear Resize's gradient, as products with a banded matrix.

The CPU's regions take lookups one row at a time, which is slow where rows are short or strided.
"""

from ort_ops.ir import Graph, Node, Results, Value, contents, first_of, idioms, pattern, rewrite
from ort_ops.ir.exact_shapes import has_shape, shape_of
from ort_ops.ir.formulas import op
from ort_ops.ir.idioms import size_of
from ort_ops.ir.queries import made_by, number
from ort_ops.ir.sizes import hint

_MOST_SUMS = 512  # each element costs so many multiplications


@pattern(
    "a weighted lookup",
    lambda is_used, seen, weights, zero, axes: op.ReduceSum(
        op.Where(is_used, op.Mul(seen, weights), zero), axes, keepdims=0
    ),
)
def _as_a_product(node: Node, is_used: Value, seen: Value, weights: Value, zero: Value, axes: Value) -> Results:
    gather = made_by(seen, "Gather")
    if gather is None or number(zero) != 0 or not all(map(has_shape, (seen, weights))):
        return None
    g, x, table, axis = node.builder, gather.input(0), gather.input(1), gather.attribute("axis")
    if table.rank != 2 or axis < 0 or list(contents.integers(axes) or ()) != [axis + 1] or not has_shape(is_used):
        return None
    expected = [*shape_of(table), *[1] * (len(shape_of(x)) - 1 - axis)]
    if not shape_of(weights) == shape_of(is_used) == expected or hint(expected[0]) > _MOST_SUMS:
        return None
    length, taps = size_of(x, axis), idioms.masked(weights, is_used).reshape(idioms.shape_of(table), 1)
    places = g.Where(table < 0, table + length, table)[..., None]
    matrix = idioms.masked(taps, places.equal(idioms.arange(length))).sum(1)
    before, after = (idioms.product(idioms.shape_of(x, *span)) for span in ((0, axis), (axis + 1,)))
    is_last = axis == len(shape_of(x)) - 1
    y = x.reshape(before, length) @ matrix.transpose() if is_last else matrix @ x.reshape(before, length, after)
    return y.reshape(idioms.shape_of(x, 0, axis), size_of(table, 0), idioms.shape_of(x, axis + 1))


def multiply_instead(g: Graph) -> None:
    rewrite(g, first_of(_as_a_product))
