"""LayerNorm and RMSNorm over the last axis, as single nodes and spelled out, and the residual sum before them."""

from typing import Any

import numpy as np

from ort_ops.ir import INTERNAL_DOMAIN, Miss, Node, Results, Value, contents, dtypes, idioms, origin, pattern
from ort_ops.ir.formulas import Formula, behind, op, ours
from ort_ops.ir.queries import made_by, number, only_reader, readers
from ort_ops.ops.row_norm import ROW_NORM

_CENTRED = {"LayerNormalization": 1, "RMSNormalization": 0, "SimplifiedLayerNormalization": 0}


def with_other_outputs(first: Value, node: Node) -> list[Value]:
    """Stand-ins for all of a node's outputs. A copy of it makes the later ones, if anything reads them."""
    if len(node.outputs) == 1:
        return [first]
    copy = node.builder.node(node.op_type, node.inputs, node.attributes, len(node.outputs), strict=False)
    return [first, *copy.outputs[1:]]


def _bare(value: Value) -> Value:
    """Looks through casts that change nothing."""
    while (cast := made_by(value, "Cast", "CastLike")) and value.dtype == cast.input(0).dtype is not None:
        value = cast.input(0)
    return origin(value)


def _unwidened(value: Value) -> Value:
    """Looks through a cast from a half type to float32 too."""
    cast = made_by(_bare(value), "Cast", "CastLike")
    widens = cast is not None and value.dtype == dtypes.FLOAT and cast.input(0).dtype in dtypes.HALVES
    return _bare(cast.input(0) if cast and widens else value)


def _over_last_axis(node: Node) -> bool:
    rank, axes = node.input(0).rank, node.optional(1)
    return bool(rank) and axes is not None and contents.integers(origin(axes)) in ([-1], [(rank or 0) - 1])


def _mean(x: Formula) -> Formula:
    return op.ReduceMean(behind(_bare, x), keepdims=1).where(_over_last_axis)


def _normalised(deviation: Formula, epsilon: Formula, scale: Formula) -> Formula:
    root = op.Sqrt(_mean(deviation**2 | deviation * deviation) + behind(number, epsilon))
    ratio = behind(_bare, deviation / root | deviation * (op.Reciprocal(root) | 1 / root))
    return (behind(_bare, op["Cast", "CastLike"](ratio)) | ratio) * scale


def _centred(x: Formula) -> Formula:
    return behind(_unwidened, behind(_unwidened, x) - _mean(behind(_unwidened, x)))


def _row_norm(node: Node, x: Value, epsilon: float, scale: Value, centred: int) -> Results:
    result = node.output
    if result.dtype not in (x.dtype, dtypes.wide(x.dtype)) or x.dtype not in dtypes.FLOATS:
        raise Miss("its result has another type than its input")
    if not (epsilon == 0 or 1e-37 < epsilon < 1e37):
        raise Miss("its epsilon does not fit a float32")
    if x.rank != result.rank or not _is_row_of(scale, x):
        raise Miss("its scale is not one number for each column")
    attributes = {"epsilon": float(np.float32(epsilon)), "centred": centred}
    return ROW_NORM(x.astype(result), idioms.widen(scale), name=node.name, **attributes)[0]


def _is_row_of(vector: Value, x: Value) -> bool:
    return bool(x.shape) and x.shape is not None and vector.shape == x.shape[-1:]


@pattern("LayerNorm", lambda x, epsilon, scale: _normalised(_centred(x), epsilon, scale))
def layer_norm(node: Node, x: Value, epsilon: float, scale: Value) -> Results:
    return _row_norm(node, x, epsilon, scale, centred=1)


@pattern("RMSNorm", lambda x, epsilon, scale: _normalised(behind(_unwidened, x), epsilon, scale))
def rms_norm(node: Node, x: Value, epsilon: float, scale: Value) -> Results:
    return _row_norm(node, x, epsilon, scale, centred=0)


@pattern("normalisation", lambda x, scale: op[tuple(_CENTRED)](x, scale))
def norm_node(node: Node, x: Value, scale: Value) -> Results:
    if not x.rank or node.attribute("axis", -1) not in (-1, x.rank - 1):
        raise Miss("it is not known to run along the last axis alone")
    if not x.dtype == scale.dtype == node.output.dtype in dtypes.FLOATS:
        raise Miss("its input, scale and result differ in type")
    # These operators never broadcast X, so a scale of several entries tells its width.
    sizes, shift = scale.shape or (), node.optional(2)
    fits = _is_row_of(scale, x) or (len(sizes) == 1 and isinstance(sizes[0], int) and sizes[0] > 1)
    if not fits or (shift is not None and shift.shape != scale.shape):
        raise Miss("its scale or bias is not one number for each column")
    attributes = {"epsilon": float(np.float32(node.attribute("epsilon", 1e-5))), "centred": _CENTRED[node.op_type]}
    y = ROW_NORM(x, idioms.widen(scale), idioms.widen(shift), name=node.name, **attributes)[0]
    return with_other_outputs(y, node)


@pattern("the bias of a norm", lambda shift: ours.RowNorm().named("norm") + shift)
def bias(node: Node, norm: Node, shift: Value) -> Results:
    if len(norm.inputs) > 2 or shift.shape != norm.input(1).shape or only_reader(norm.output) is not node:
        return None
    return ROW_NORM(*norm.inputs, idioms.widen(shift), name=norm.name, **ROW_NORM.arguments(norm)[1])[0]


def _is_plain_norm(node: Node) -> bool:
    return node.is_a("RowNorm", domain=INTERNAL_DOMAIN) and node.optional(3) is None


def _settings(node: Node) -> tuple[list[Value | None], dict[str, Any]]:
    """A RowNorm's scale and bias, before they were widened, and its attributes."""
    inputs, attributes = ROW_NORM.arguments(node)
    return [None if value is None else _unwidened(value) for value in inputs[1:3]], attributes


def _place(value: Value) -> int | None:
    """Where the value is made among the nodes that the pass has been through; None if it comes later."""
    nodes = value.builder.nodes
    if value.producer is None:
        return -1
    return nodes.index(value.producer) if value.producer in nodes else None


def _are_alike(a: Value, b: Value) -> bool:
    """Whether a sum of the two broadcasts neither, unless sizes that are known only at run time turn out to differ."""
    if a.shape is None or b.shape is None or a.rank != b.rank:
        return False
    return all(m == n or 1 not in (m, n) for m, n in zip(a.shape, b.shape, strict=True))


@pattern("a residual", op.Add().where(lambda node: _are_alike(node.input(0), node.input(1))))
def sum_before_norm(node: Node) -> Results:
    """The Add becomes the norm that reads it, since other nodes may read the sum first."""
    for reader in filter(_is_plain_norm, readers(node.output)):
        vectors, attributes = _settings(reader)
        if _bare(reader.input(0)) is node.output and all(v is None or _place(v) is not None for v in vectors):
            # The branch goes first: under mixed precision it is the operand that is sure to be half.
            a, b = sorted((node.input(0), node.input(1)), key=lambda value: _place(origin(value)) or 0)
            branch, residual = (
                own if own.shape == node.output.shape else idioms.expand(own, idioms.shape_of(other))
                for own, other in ((b, a), (a, b))
            )
            return ROW_NORM(branch, *map(idioms.widen, vectors), residual, name=reader.name, **attributes)[1:]
    return None


@pattern("a residual", ours.RowNorm().where(_is_plain_norm))
def norm_after_sum(node: Node) -> Results:
    """The norm that `sum_before_norm` has computed already."""
    maker = (total := _bare(node.input(0))).producer
    is_done = maker is not None and maker.key == node.key and total is maker.outputs[1]
    return maker.outputs if maker and is_done and _settings(maker) == _settings(node) else None
