"""Spells normalisations, softmax and their kin out in the element-wise operators and reductions that regions take."""

from collections.abc import Callable, Sequence
from math import prod

from ort_ops.ir import DOMAIN, INTERNAL_DOMAIN, Graph, Node, Results, Value, dtypes, first_of, pattern, rewrite
from ort_ops.ir.exact_shapes import has_shape, shape_of
from ort_ops.ir.formulas import op
from ort_ops.ir.idioms import reshape_like, size_of, widen
from ort_ops.ir.idioms import shape_of as shape_vector
from ort_ops.ir.queries import readers
from ort_ops.ir.sizes import typical
from ort_ops.ir.table import Key
from ort_ops.ops.linear import LINEAR_GRAD
from ort_ops.passes.specialise.size_inputs import size_input
from ort_ops.regions.elements import can_be_fused, reduced_axes
from ort_ops.rules.interpolation import Interpolation, is_plainly_linear
from ort_ops.rules.normalisation import Standardised

Spelling = Callable[[Node], Sequence[Value] | None]
_LONG = 4096  # elements that no longer stay in a processor's cache between two passes


def _summing(term: Callable[[Value], Value], finish: Callable[[Value, Value], Value]) -> Spelling:
    """`finish` takes the sum, and how many terms it has."""

    def spelled(node: Node) -> Sequence[Value] | None:
        x, axes = widen(node.input(0)), reduced_axes(node)
        if not axes:
            return None
        count = x.builder.Size(x) / x.builder.Size(total := term(x).sum(axes, bool(node.attribute("keepdims"))))
        return [finish(total, count.astype(x))]

    return spelled


def _mean_of_image(node: Node) -> Sequence[Value]:
    x = widen(node.input(0))
    return [x.mean(range(2, len(shape_of(x))), keepdims=True)]


def _softmax(node: Node) -> Sequence[Value]:
    g, x, axis = node.builder, widen(node.input(0)), node.attribute("axis")
    shifted = x - x.max(axis, keepdims=True)
    powers = g.Exp(shifted)
    total = powers.sum(axis, keepdims=True)
    return [powers * (1 / total) if node.op_type == "Softmax" else shifted - g.Log(total)]


def _layer_norm(node: Node) -> Sequence[Value] | None:
    x, axis = widen(node.input(0)), node.attribute("axis", -1)
    if any(output.uses for output in node.outputs[1:]):
        return None
    rows = x if axis == -1 else node.builder.Flatten(x, axis=axis)
    standard = Standardised(rows, [-1], node.attribute("epsilon", 1e-5), node.op_type == "LayerNormalization").value
    y = reshape_like(standard, x) * node.input(1).astype(x)
    return [y if node.optional(2) is None else y + node.input(2).astype(x)]


def _group_norm(node: Node) -> Sequence[Value]:
    x, scale, bias = (widen(node.input(index)) for index in range(3))
    groups = node.attribute("num_groups") or size_of(x, 1)
    standard = Standardised(x.reshape(size_of(x, 0), groups, -1), [2], node.attribute("epsilon")).value
    return [reshape_like(standard.reshape(size_of(x, 0), shape_vector(scale), -1) * scale[:, None] + bias[:, None], x)]


def _frozen_batch_norm(node: Node) -> Sequence[Value] | None:
    x = widen(node.input(0))
    if len(node.outputs) > 1 or len(shape_of(x)) < 2:
        return None
    scale, bias, mean, variance = (
        node.input(i).astype(x).reshape(-1, [1] * (len(shape_of(x)) - 2)) for i in range(1, 5)
    )
    return [(x - mean) * (scale / x.builder.Sqrt(variance + node.attribute("epsilon"))) + bias]


def _depth_to_space(node: Node) -> Sequence[Value]:
    x, block, is_depth_first = node.input(0), node.attribute("blocksize"), node.attribute("mode") == "DCR"
    parts = [block, block, -1] if is_depth_first else [-1, block, block]
    tiles = x.reshape(size_of(x, 0), parts, shape_vector(x, 2))
    order = (0, 3, 4, 1, 5, 2) if is_depth_first else (0, 1, 4, 2, 5, 3)
    return [tiles.transpose(*order).reshape(size_of(x, 0), -1, shape_vector(x, 2) * block)]


def _resize(node: Node) -> Sequence[Value] | None:
    if not is_plainly_linear(node) or 0 in shape_of(node.output):
        return None
    y = widen(node.input(0))
    for axis, (before, after) in reversed(list(enumerate(zip(shape_of(y), shape_of(node.output), strict=True)))):
        y = y if before == after else Interpolation(node, axis, size_input(node.builder, [after])).forward(y)
    return [y]


def _bias_gradient(node: Node) -> Sequence[Value] | None:
    """The loop that makes dY can sum it on the way."""
    (d_y, *others), attributes = LINEAR_GRAD.arguments(node)
    assert d_y is not None
    source = d_y.producer
    while source is not None and source.traits.aliases and not source.is_a("Cast"):
        source = source.input(0).producer
    if not node.outputs[1].uses or attributes["padding"] or source is None or not can_be_fused(source):
        return None
    d_bias = widen(d_y).sum(range(len(shape_of(d_y)) - 1))
    return [LINEAR_GRAD(d_y, *others, name=node.name, **attributes)[0], d_bias]


def _decomposition(node: Node) -> Sequence[Value]:
    assert node.operator is not None
    return node.operator.expand(node)


_STANDARD: dict[str, Spelling] = {
    "BatchNormalization": _frozen_batch_norm,
    "DepthToSpace": _depth_to_space,
    "GlobalAveragePool": _mean_of_image,
    "Resize": _resize,
    "ReduceL1": _summing(abs, lambda total, count: total),
    "ReduceL2": _summing(lambda x: x * x, lambda total, count: total.builder.Sqrt(total)),
    "ReduceMean": _summing(lambda x: x, lambda total, count: total / count),
    "ReduceSumSquare": _summing(lambda x: x * x, lambda total, count: total),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("GroupNormalization", "InstanceNormalization"), _group_norm),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), _layer_norm),
}
_DECOMPOSED = "BatchNorm BatchNormGrad ElementwiseMulGrad RowSoftmax RowSoftmaxGrad SumToShape".split()
_SPELLINGS: dict[Key, Spelling] = {
    **{("", name): spelling for name, spelling in _STANDARD.items()},
    **{(INTERNAL_DOMAIN, name): _decomposition for name in _DECOMPOSED},
    (DOMAIN, "ElementwiseMul"): _decomposition,
}


def _spelled_out(node: Node, spellings: dict[Key, Spelling]) -> Results:
    if node.is_a("CastLike") and node.output.dtype is not None:
        return node.input(0).astype(node.output.dtype)
    if node.key not in spellings or node.input(0).dtype not in dtypes.FLOATS:
        return None
    tensors = [value for value in (*node.inputs, node.output) if value is not None]
    if not all(map(has_shape, tensors)) or 0 in shape_of(node.input(0)) or not shape_of(node.input(0)):
        return None
    results = spellings[node.key](node)
    return results and [result.astype(output) for result, output in zip(results, node.outputs, strict=False)]


_IN_FLOAT64 = op.Cast(to=dtypes.DOUBLE).named("widening").where(lambda node: node.input(0).dtype == dtypes.FLOAT)
_TOTAL = op.ReduceSum(_IN_FLOAT64 | op.Flatten(_IN_FLOAT64)).named("total")


@pattern("a sum", op.Cast(_TOTAL | op.Reshape(_TOTAL) | op.Reshape(op.Reshape(_TOTAL))))
def _sum_in_float32(node: Node, total: Node, widening: Node) -> Results:
    """Decompositions take float64 for fear of ONNX Runtime's running sums. A region adds up in a tree."""
    if node.output.dtype == dtypes.DOUBLE or not has_shape(node.output) or not has_shape(total.input(0)):
        return None
    terms = reshape_like(widening.input(0), total.input(0))
    found = node.builder.node("ReduceSum", [terms, *total.inputs[1:]], total.attributes).output
    return reshape_like(found, node.input(0)).astype(node.output)


def _one_pass_moments(g: Graph) -> None:
    """Takes a variance from the squares of the distances to the first element, along with the mean.

    That costs a few of float32's digits, which a half type never had.
    """
    variances: dict[Node, Value] = {}

    def rewriter(node: Node) -> Results:
        if node in variances:
            return variances[node]
        if not node.is_a("ReduceMean") or not node.attribute("keepdims") or node.output.dtype != dtypes.FLOAT:
            return None
        x = node.input(0)
        if not has_shape(x) or not (axes := reduced_axes(node)) or typical(prod(shape_of(x)[a] for a in axes)) < _LONG:
            return None
        deviations = [each.output for each in readers(node.output) if each.is_a("Sub") and each.input(0) is x]
        squares = [each.output for d in deviations for each in readers(d) if each.is_a("Mul") and each.inputs == [d, d]]
        means = [each for square in squares for each in readers(square) if each.key == node.key]
        if not (means := [each for each in means if each.attribute("keepdims") and reduced_axes(each) == axes]):
            return None
        first = g.Slice(x, [0] * len(axes), [1] * len(axes), axes)
        shifted = x - first
        offset, square = (each.mean(axes, keepdims=True) for each in (shifted, shifted * shifted))
        variances.update(dict.fromkeys(means, g.Max(square - offset * offset, 0)))
        return first + offset

    rewrite(g, rewriter)


def spell_out(g: Graph, merge: Callable[[Graph], None], is_mixed: bool) -> None:
    """`merge` removes what has been spelled out twice, as by a layer and by its gradient."""
    without_means = {key: each for key, each in _SPELLINGS.items() if key != ("", "ReduceMean")}
    rewrite(g, lambda node: _spelled_out(node, without_means))
    rewrite(g, first_of(_sum_in_float32))
    if is_mixed:
        merge(g)
        _one_pass_moments(g)
    last = _SPELLINGS | {(INTERNAL_DOMAIN, "LinearGrad"): _bias_gradient}
    rewrite(g, lambda node: _spelled_out(node, last))
