"""LayerNorm and RMSNorm over the last axis, as single nodes and spelled out, and the residual sum before them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ort_ops.graph import contents, dtypes, idioms
from ort_ops.graph.operator import INTERNAL_DOMAIN
from ort_ops.graph.value import Node, Value, origin
from ort_ops.ops.row_norm import ROW_NORM
from ort_ops.passes.recognise.view import View, made_by, number

_CENTRED = {"LayerNormalization": 1, "RMSNormalization": 0, "SimplifiedLayerNormalization": 0}


class _Standardised(NamedTuple):
    x: Value
    epsilon: float
    centred: int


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


def _narrow(value: Value) -> Value:
    """Looks through a cast from a half type to float32 too."""
    cast = made_by(_bare(value), "Cast", "CastLike")
    widens = cast is not None and value.dtype == dtypes.FLOAT and cast.input(0).dtype in dtypes.HALVES
    return _bare(cast.input(0) if cast and widens else value)


def _either_way(node: Node | None) -> Iterator[tuple[Value, Value]]:
    if node is not None:
        yield node.input(0), node.input(1)
        yield node.input(1), node.input(0)


def _averaged(value: Value) -> Value | None:
    """What this is the mean of, along the last axis, which it keeps."""
    node = made_by(value, "ReduceMean")
    if node is None or not node.attribute("keepdims") or node.optional(1) is None or not (rank := node.input(0).rank):
        return None
    return _bare(node.input(0)) if contents.integers(origin(node.input(1))) in ([-1], [rank - 1]) else None


def _squared(value: Value | None) -> Value | None:
    if (node := made_by(value, "Pow")) and number(node.input(1)) == 2:
        return _narrow(node.input(0))
    if (node := made_by(value, "Mul")) and _narrow(node.input(0)) is _narrow(node.input(1)):
        return _narrow(node.input(0))
    return None


def _inverted(value: Value) -> Value | None:
    if node := made_by(value, "Reciprocal"):
        return node.input(0)
    return node.input(1) if (node := made_by(value, "Div")) and number(node.input(0)) == 1 else None


def _uncentred(value: Value | None) -> Value | None:
    """x, if this is x minus its mean."""
    if (node := made_by(value, "Sub")) is None or (x := _averaged(node.input(1))) is None:
        return None
    return _narrow(x) if _narrow(x) is _narrow(node.input(0)) else None


def _standardised(value: Value) -> _Standardised | None:
    """Matches deviation / sqrt(mean(deviation^2) + epsilon)."""
    quotients = [(above, _inverted(factor)) for above, factor in _either_way(made_by(value, "Mul"))]
    if node := made_by(value, "Div"):
        quotients.append((node.input(0), node.input(1)))
    for above, below in quotients:
        if (root := made_by(below, "Sqrt")) is None:
            continue
        for variance, constant in _either_way(made_by(root.input(0), "Add")):
            epsilon, deviation = number(constant), _squared(_averaged(variance))
            if epsilon is None or deviation is None or not (epsilon == 0 or 1e-37 < epsilon < 1e37):
                continue  # the attribute is a float32
            if (x := _uncentred(deviation)) is not None and x is _uncentred(_bare(above)):
                return _Standardised(x, epsilon, 1)
            if deviation is _narrow(above):
                return _Standardised(deviation, epsilon, 0)
    return None


def _is_row_of(vector: Value, x: Value) -> bool:
    return bool(x.shape) and x.shape is not None and vector.shape == x.shape[-1:]


def _from_node(node: Node) -> Sequence[Value] | None:
    x, scale, bias = node.input(0), node.input(1), node.optional(2)
    if (
        not x.rank
        or node.attribute("axis", -1) not in (-1, x.rank - 1)
        or not x.dtype == scale.dtype == node.output.dtype
    ):
        return None
    # These operators never broadcast X, so a scale of several entries tells its width.
    sizes = scale.shape or ()
    fits = _is_row_of(scale, x) or (len(sizes) == 1 and isinstance(sizes[0], int) and sizes[0] > 1)
    if not fits or (bias is not None and bias.shape != scale.shape):
        return None
    attributes = {"epsilon": float(np.float32(node.attribute("epsilon", 1e-5))), "centred": _CENTRED[node.op_type]}
    return with_other_outputs(
        ROW_NORM(x, idioms.widen(scale), idioms.widen(bias), name=node.name, **attributes)[0], node
    )


def _from_product(node: Node) -> Sequence[Value] | None:
    result = node.output
    for value, scale in _either_way(node):
        cast = made_by(_bare(value), "Cast", "CastLike")
        found = _standardised(_bare(cast.input(0) if cast else value))
        if found is None or found.x.rank != result.rank or not _is_row_of(scale, found.x):
            continue
        if found.x.dtype == result.dtype or dtypes.wide(found.x.dtype) == result.dtype:
            x, epsilon = found.x.astype(result), float(np.float32(found.epsilon))
            return ROW_NORM(x, idioms.widen(scale), epsilon=epsilon, centred=found.centred, name=node.name)[:1]
    return None


def _with_bias(view: View, node: Node) -> Sequence[Value] | None:
    for value, bias in _either_way(node):
        norm = made_by(value, "RowNorm", domain=INTERNAL_DOMAIN)
        if norm and len(norm.inputs) == 2 and bias.shape == norm.input(1).shape and view.only_reader(value) is node:
            return ROW_NORM(*norm.inputs, idioms.widen(bias), name=norm.name, **ROW_NORM.arguments(norm)[1])[:1]
    return None


def norm(view: View, node: Node) -> Sequence[Value] | None:
    if node.domain or node.output.dtype not in dtypes.FLOATS:
        return None
    if node.op_type in _CENTRED:
        return _from_node(node)
    if node.op_type == "Mul":
        return _from_product(node)
    return _with_bias(view, node) if node.op_type == "Add" else None


def _is_plain_norm(node: Node) -> bool:
    return (node.domain, node.op_type) == (INTERNAL_DOMAIN, "RowNorm") and node.optional(3) is None


def _settings(node: Node) -> tuple[list[Value | None], dict[str, Any]]:
    """A RowNorm's scale and bias, before they were widened, and its attributes."""
    inputs, attributes = ROW_NORM.arguments(node)
    return [None if value is None else _narrow(value) for value in inputs[1:3]], attributes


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


def _absorb_sum(view: View, node: Node) -> Sequence[Value] | None:
    for reader in filter(_is_plain_norm, view.readers(node.output)):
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


def residual_norm(view: View, node: Node) -> Sequence[Value] | None:
    """A sum's Add becomes the norm that reads it, since other nodes may read the sum first. The norm then goes."""
    if not node.domain and node.op_type == "Add" and _are_alike(node.input(0), node.input(1)):
        return _absorb_sum(view, node)
    if not _is_plain_norm(node) or (maker := (total := _bare(node.input(0))).producer) is None:
        return None
    is_absorbed = (maker.domain, maker.op_type) == (node.domain, node.op_type) and total is maker.outputs[1]
    return maker.outputs if is_absorbed and _settings(maker) == _settings(node) else None
