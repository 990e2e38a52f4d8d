"""Reductions and scans along axes, and softmax."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ort_ops.ir import Gradients, Node, Value, contents, dtypes, idioms, rule
from ort_ops.ir.idioms import shape_of
from ort_ops.rules.exact_outputs import with_exact_output


class _Reduction:
    """A Reduce node's axes, which may arrive only at run time."""

    def __init__(self, node: Node) -> None:
        g, x, axes = node.builder, node.input(0), node.optional(1)
        self.x, self._node = x, node
        rank = idioms.rank_of(x)
        listed = g.vector() if axes is None else g.vector(axes)
        listed = g.Where(listed < 0, listed + rank, listed)
        every = idioms.arange(rank)
        if x.rank is not None and (known := contents.integers(listed)) is not None:
            if not known and not node.attribute("noop_with_empty_axes"):
                known = range(x.rank)
            self.is_reduced = g.constant([axis in known for axis in range(x.rank)], dtypes.BOOL)
        else:
            # The -1 matches no axis; it is there because CUDA cannot sum over nothing.
            self.is_reduced = every[:, None].equal(g.vector(listed, -1)).astype(dtypes.INT64).sum(1) > 0
            if not node.attribute("noop_with_empty_axes"):
                self.is_reduced |= shape_of(listed).equal(0)
        self._axes = listed

    def kept(self, reduced: Value) -> Value:
        """A value of the output's shape, with the reduced axes back as 1s."""
        if self._node.attribute("keepdims"):
            return reduced
        return reduced.reshape(self.x.builder.Where(self.is_reduced, 1, shape_of(self.x)))

    def over(self, op_type: str, value: Value) -> Value:
        """Another reduction over the same axes, keeping them."""
        return value.builder.op(
            op_type, value, self._axes, noop_with_empty_axes=self._node.attribute("noop_with_empty_axes")
        )

    def count(self) -> Value:
        return idioms.scalar(idioms.product(self.x.builder.Where(self.is_reduced, shape_of(self.x), 1)))


def _mean(r: _Reduction, x: Value, y: Value, dy: Value) -> Value:
    return idioms.expand((idioms.widen(dy) / r.count().astype(idioms.widen(dy))).astype(dy), shape_of(x))


def _extreme(r: _Reduction, x: Value, y: Value, dy: Value) -> Value:
    """Entries that tie share the gradient equally, as in PyTorch's amax."""
    hits = x.equal(y).astype(idioms.widen(dy))
    ties = x.builder.Max(r.over("ReduceSum", hits), 1)  # on CUDA the maximum of -inf alone equals no entry
    return (hits * (idioms.widen(dy) / ties)).astype(dy)


def product_of_others(x: Value, group_sum: Callable[[Value], Value], group_product: Callable[[Value], Value]) -> Value:
    """For each entry, the product of the rest of its group, without dividing by a zero."""
    g, is_zero = x.builder, x.equal(0)
    nonzero, zeros = g.Where(is_zero, 1, x), idioms.masked(x, is_zero)
    other_zeros = group_sum(is_zero.astype(x)) - is_zero.astype(x)
    # With one other zero the factor is that entry itself, so that the second derivative sees it.
    factor = g.Where(other_zeros.equal(0), 1, idioms.masked(group_sum(zeros) - zeros, other_zeros.equal(1)))
    return factor * (group_product(nonzero) / nonzero)


def _product(r: _Reduction, x: Value, y: Value, dy: Value) -> Value:
    return dy * product_of_others(x, partial(r.over, "ReduceSum"), partial(r.over, "ReduceProd"))


_FORMULAS: dict[str, Callable[[_Reduction, Value, Value, Value], Value]] = {
    "ReduceSum": lambda r, x, y, dy: idioms.expand(dy, shape_of(x)),
    "ReduceMean": _mean,
    "ReduceSumSquare": lambda r, x, y, dy: x * (dy * 2),
    "ReduceL1": lambda r, x, y, dy: x.builder.Sign(x) * dy,
    "ReduceL2": lambda r, x, y, dy: x * (dy / x.builder.Where(y.equal(0), 1, y)),  # 0 at the origin
    "ReduceLogSum": lambda r, x, y, dy: idioms.expand(dy / r.over("ReduceSum", x), shape_of(x)),
    "ReduceLogSumExp": lambda r, x, y, dy: dy * x.builder.Exp(x - y),
    "ReduceMax": _extreme,
    "ReduceMin": _extreme,
    "ReduceProd": _product,
}


def reduction(node: Node, dy: Value) -> Gradients:
    r = _Reduction(node)
    return [_FORMULAS[node.op_type](r, node.input(0), r.kept(node.output), r.kept(dy)), None]


for _op_type, _formula in _FORMULAS.items():
    rule(_op_type)(with_exact_output(reduction) if _formula is _extreme else reduction)


def sum_along(x: Value, axis: int) -> Value:
    return x.sum(axis, keepdims=True)


def _comes_through_where(gradient: Value) -> bool:
    pending, seen = [gradient], set()
    while pending:
        if (source := pending.pop().producer) is not None and source not in seen:
            seen.add(source)
            if source.op_type == "Where":
                return True
            if source.op_type in ("Identity", "Cast", "Add", "Reshape", "SumToShape"):
                pending += [value for value in source.inputs if value is not None]
    return False


@rule("Softmax")
def softmax(node: Node, dy: Value) -> Gradients:
    y = node.output
    if _comes_through_where(dy):
        # Attention follows a softmax that may be fully masked with Where(IsNaN(y), 0, y). The rows
        # of NaN then receive no gradient, and must pass none on.
        y = idioms.masked(y, y.equal(y) | ~dy.equal(0))
    return [y * (dy - sum_along(dy * y, node.attribute("axis")))]


@rule("LogSoftmax")
def log_softmax(node: Node, dy: Value) -> Gradients:
    return [dy - node.builder.Exp(node.output) * sum_along(dy, node.attribute("axis"))]


def _scan_back(node: Node, value: Value) -> Value:
    """For each entry, the sum of `value` over the outputs that it went into."""
    attributes = {"exclusive": node.attribute("exclusive"), "reverse": 1 - node.attribute("reverse")}
    return node.builder.CumSum(value, node.input(1), **attributes)


@rule("CumSum")
def cumulative_sum(node: Node, dy: Value) -> Gradients:
    return [_scan_back(node, dy), None]


@rule("CumProd")
def cumulative_product(node: Node, dy: Value) -> Gradients:
    """Before the first zero, divide by the entry; at it, multiply again without it; after it, 0."""
    g, x, axis = node.builder, node.input(0), node.input(1)
    attributes: dict[str, Any] = {name: node.attribute(name) for name in ("exclusive", "reverse")}
    is_zero = x.equal(0)
    zeros_so_far = g.CumSum(is_zero.astype(x), axis, reverse=attributes["reverse"])
    gradient = _scan_back(node, dy * node.output) / g.Where(is_zero, 1, x)
    for ordinal in (1, 2):  # the second zero's gradient is 0, but its second derivative is not
        this_zero = is_zero & zeros_so_far.equal(ordinal)
        gradient = g.Where(
            this_zero, _scan_back(node, dy * g.CumProd(g.Where(this_zero, 1, x), axis, **attributes)), gradient
        )
    return [gradient, None]
