"""Pushes the transposes to channels last through what follows them, until they meet the ones that lead back."""

from typing import Any

from ort_ops.ir import Kind, Node, Value, contents, dtypes, idioms, made_by, pattern, table
from ort_ops.ir.formulas import op
from ort_ops.ops.image_windows import TO_FIRST, TO_LAST
from ort_ops.web.wide_convolution import sum_of_rows


def _behind(value: Value | None) -> Value | None:
    node = made_by(value, "Transpose")
    return node.input(0) if node is not None and node.attribute("perm") == list(TO_LAST) else None


def _is_image(value: Value | None) -> bool:
    """Whether a transpose of it would cost a pass over all pixels."""
    return value is not None and value.rank == 4 and value.shape[1:3] != (1, 1) and not made_by(value, "Expand")  # type: ignore[index]


def _first(value: Value | None) -> Value | None:
    """The value, as it broadcasts to an image, with channels first."""
    if value is None or set(value.shape or ()) <= {1}:
        return value
    if (found := _behind(value)) is not None:
        return found
    g, missing = value.builder, 4 - idioms.static_rank(value)
    if missing == 3:
        return g.Unsqueeze(value, [1, 2])
    if (node := made_by(value, "Expand")) and not missing and node.input(0).rank == 4 and node.input(1).shape == (4,):
        return g.Expand(_first(node.input(0)), node.input(1)[list(TO_FIRST)])
    return (g.Unsqueeze(value, list(range(missing))) if missing else value).transpose(*TO_FIRST)


@pattern("channels first", op["Cast", "Concat", *table.standard(Kind.ELEMENTWISE)]())
def _elementwise(node: Node) -> Value | None:
    is_known = all(value is None or value.shape is not None for value in node.inputs)
    if node.output.rank != 4 or not is_known or not any(_behind(value) is not None for value in node.inputs):
        return None
    if any(_is_image(value) and _behind(value) is None for value in node.inputs):
        return None
    attributes: dict[str, Any] = dict(node.attributes)
    if node.op_type == "Concat":
        attributes["axis"] = TO_LAST[node.attribute("axis")]
    moved = node.builder.node(node.op_type, [*map(_first, node.inputs)], attributes, name=node.name)
    return moved.output.transpose(*TO_LAST)


@pattern("channels first", lambda x: op.ReduceSum(op.Flatten(x, axis=-1), 0, keepdims=0))
def _channel_sums(x: Value) -> Value | None:
    if (planes := _behind(x)) is not None:
        return planes.sum([0, 2, 3])
    if x.rank != 4 or x.dtype != dtypes.FLOAT:
        return None
    return sum_of_rows(x.reshape(idioms.product(idioms.shape_of(x, 0, 2)), idioms.shape_of(x, 2))).sum(0)


@pattern("channels last", op["Add", "Sub", "Mul"]())
def _by_channel(node: Node) -> Value | None:
    """ONNX Runtime broadcasts run by run, so a vector of channels is first spread over a row of pixels."""
    x, vector = node.input(0), node.input(1)
    if x.shape is None or x.rank != 4 or vector.shape != x.shape[3:] or x.dtype != dtypes.FLOAT:
        return None
    return node.builder.op(node.op_type, x, node.builder.Expand(vector, idioms.shape_of(x, 2)), name=node.name)


@pattern("channels first", op.ReduceSum(keepdims=1))
def _sum(node: Node) -> Value | None:
    planes, axes = _behind(node.input(0)), contents.integers(node.optional(1))
    if planes is None or not axes:
        return None
    return planes.sum(sorted(TO_LAST[axis] for axis in axes), keepdims=True).transpose(*TO_LAST)


@pattern("channels first", op.Transpose(perm=list(TO_FIRST)))
def _way_back(node: Node) -> Value | None:
    return _behind(node.input(0))


@pattern("channels first", op.Shape())
def _shape(node: Node) -> Value | None:
    if (planes := _behind(node.input(0))) is None:
        return None
    return idioms.shape_of(planes)[node.builder.vector(TO_LAST[node.attribute("start") : node.attribute("end")])]


PATTERNS = [_elementwise, _by_channel, _channel_sums, _sum, _way_back, _shape]
