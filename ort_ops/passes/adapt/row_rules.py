"""How a node that works along its first axis runs on rows that are apart. A rule gives None if it cannot."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ort_ops.ir import Kind, Node, Value, contents, dims, idioms
from ort_ops.ir.idioms import shape_of, size_of

if TYPE_CHECKING:
    from ort_ops.passes.adapt.rows import Rows

Rule = Callable[["Rows", Node], list[Value] | None]


def _listed_axes(node: Node, index: int, default: Sequence[int]) -> list[int] | None:
    listed = default if node.optional(index) is None else contents.integers(node.input(index))
    return None if listed is None else [axis % (node.input(0).rank or 1) for axis in listed]


def touched_axes(node: Node) -> list[int] | None:
    """The axes of the first input that the node works along; None if that is not known."""
    rank, kind = node.input(0).rank or 0, node.traits.kind
    if node.domain or not rank:
        return None
    if kind is Kind.ALONG_AXIS or node.is_a("Gather"):
        return [node.attribute("axis", -1) % rank]
    if kind is Kind.REDUCTION:
        return _listed_axes(node, 1, []) or None if node.optional(1) is not None else list(range(rank))
    if node.is_a("Transpose"):
        return [axis for axis, source in enumerate(node.attribute("perm") or range(rank)[::-1]) if axis != source]
    if node.is_a("Slice"):
        count = (node.input(1).shape or dims.unknown(1))[0]
        return _listed_axes(node, 3, range(count)) if isinstance(count, int) else None
    if (
        node.is_a("Pad")
        and (margins := contents.integers(node.input(1)))
        and (axes := _listed_axes(node, 3, range(rank)))
    ):
        return [axis for axis, *sides in zip(axes, margins, margins[len(axes) :], strict=False) if any(sides)]
    if node.is_a("Resize") and not node.attribute("axes") and node.optional(3) is None:
        scales = node.input(2).known
        return None if scales is None else [axis for axis, scale in enumerate(scales) if scale != 1]
    return None


def _others(rows: Rows, node: Node) -> list[Any] | None:
    return None if any(map(rows.varies, node.inputs[1:])) else [rows.twins[value] for value in node.inputs[1:]]


def _broadcasting(rows: Rows, node: Node) -> list[Value] | None:
    return rows.copy(node, [rows.aligned(value, node.output.rank or 0) for value in node.reads])


def _along_an_axis(rows: Rows, node: Node) -> list[Value] | None:
    axis = node.attribute("axis", -1)
    if node.is_a("Concat", "GatherElements"):
        return rows.copy(node, [*map(rows.spread, node.inputs)], axis=axis + (axis >= 0))
    others = _others(rows, node)
    return None if others is None else rows.copy(node, [rows.apart(node.input(0)), *others], axis=axis + (axis >= 0))


def _gather(rows: Rows, node: Node) -> list[Value] | None:
    if rows.varies(node.input(0)):
        return _along_an_axis(rows, node)
    axis, (found,) = (
        node.attribute("axis") % (node.input(0).rank or 1),
        rows.copy(node, [*map(rows.apart, node.inputs)]),
    )
    return [found.transpose(axis, *range(axis), *range(axis + 1, idioms.static_rank(found)))]


def _with_axes(index: int) -> Rule:
    """For an operator that has its axes as this input."""

    def shifted(rows: Rows, node: Node) -> list[Value] | None:
        axes, others = touched_axes(node), _others(rows, node)
        if not axes or others is None:
            return None
        axes = _listed_axes(node, index, range(node.input(0).rank or 0)) if node.is_a("Pad") else axes
        inputs = [rows.apart(node.input(0)), *others, *[None] * index]
        inputs[index] = rows.g.constant([axis + 1 for axis in axes or ()], "int64")
        return rows.copy(node, inputs[: max(index + 1, len(node.inputs))])

    return shifted


def _transpose(rows: Rows, node: Node) -> list[Value] | None:
    order = node.attribute("perm") or range(node.output.rank or 0)[::-1]
    return [rows.apart(node.input(0)).transpose(0, *(axis + 1 for axis in order))]


def _repeating(rows: Rows, node: Node) -> list[Value] | None:
    x, sizes = rows.aligned(node.input(0), node.output.rank or 0), rows.twins[node.input(1)]
    ones = idioms.repeated(1, (node.output.rank or 0) + 1 - shape_of(sizes))
    return rows.copy(node, [x, rows.g.vector(ones, sizes)])


def _product(rows: Rows, node: Node) -> list[Value] | None:
    a, b = node.input(0), node.input(1)
    if not rows.varies(b) and b.rank == 2:
        return rows.copy(node, [rows.apart(a), rows.twins[b]])
    return _broadcasting(rows, node) if min(a.rank or 0, b.rank or 0) > 1 else None


def _resize(rows: Rows, node: Node) -> list[Value] | None:
    x, others = node.input(0), _others(rows, node)
    if (
        others is None
        or node.attribute("axes")
        or len(others) < 3
        or (x.shape or ())[:1] != (node.output.shape or ())[:1]
    ):
        return None
    merged = rows.merged(x)
    (y,) = rows.copy(node, [merged, *others[:2], rows.g.vector(size_of(merged, 0), others[2][1:])])
    return [y.reshape(rows.count, size_of(y, 0) / rows.count, shape_of(y, 1))]


def _recurrent(rows: Rows, node: Node) -> list[Value] | None:
    """The rows join the layer's own batch."""
    if node.attribute("layout") or any(rows.varies(node.optional(index)) for index in (1, 2, 3, 7)):
        return None

    def joined(index: int, old: Value | None) -> Value | None:
        if old is None or index in (1, 2, 3, 7):
            return rows.twins[old]
        x = rows.spread(old)
        if index == 4:
            return x.reshape(-1)
        return x.transpose(1, 0, 2, 3).reshape(size_of(x, 1), rows.count * size_of(x, 2), size_of(x, 3))

    def parted(y: Value, axis: int) -> Value:
        y = y.reshape(shape_of(y, 0, axis), rows.count, size_of(y, axis) / rows.count, size_of(y, -1))
        return y.transpose(axis, *range(axis), axis + 1, axis + 2)

    found = rows.copy(node, [joined(*each) for each in enumerate(node.inputs)])
    return [parted(y, 1 if index else 2) for index, y in enumerate(found)]


_BY_KIND: dict[Kind, Rule] = {
    **dict.fromkeys((Kind.ELEMENTWISE, Kind.CAST), _broadcasting),
    Kind.ALONG_AXIS: _along_an_axis,
    Kind.REDUCTION: _with_axes(1),
}
_RULES: dict[str, Rule] = {
    **dict.fromkeys(("Concat", "GatherElements"), _along_an_axis),
    **dict.fromkeys(("Expand", "Tile"), _repeating),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent),
    **dict.fromkeys(("Pad", "Slice"), _with_axes(3)),
    "Gather": _gather,
    "MatMul": _product,
    "Resize": _resize,
    "Transpose": _transpose,
}


def find(node: Node) -> Rule | None:
    return None if node.domain or node.bodies else _RULES.get(node.op_type) or _BY_KIND.get(node.traits.kind)
