"""Moves convolutional networks to channels-last operators.

Each converted node ends in a Transpose back to ONNX's layout. The next one reads what lies behind that, so only the
Transposes at the borders of a region stay alive.
"""

from collections.abc import Callable
from operator import ge
from typing import Any

from ort_ops.ir import Miss, Node, Value, contents, dims, dtypes, idioms, pattern, table, windows
from ort_ops.ir.formulas import op
from ort_ops.ir.idioms import shape_of, size_of, static_rank
from ort_ops.ir.queries import made_by, number
from ort_ops.ops.batch_norm import BATCH_NORM
from ort_ops.ops.conv2d import CONV_2D, CONV_2D_TRANSPOSED
from ort_ops.ops.max_pool2d import MAX_POOL_2D
from ort_ops.ops.sum_to_shape import sum_to_shape
from ort_ops.passes.canonicalise.batch_norm import BORDER, first_order, last_order, normalise_rows, to_first

_FEW_CHANNELS = range(5)  # Conv2d copies such images anyway, and so reads either layout


def _behind(value: Value | None) -> Value | None:
    """The channels-last form of a value that has one."""
    node = made_by(value, "Transpose")
    return node.input(0) if node is not None and node.name == BORDER else None


def _to_last(value: Value, rank: int) -> Value:
    """The value, as it broadcasts to this rank, with channels last."""
    if value.rank == rank and (found := _behind(value)) is not None:
        return found
    if value.rank != rank:
        value = value.builder.Unsqueeze(value, list(range(rank - static_rank(value))))
    if (node := made_by(value, "Transpose")) and node.attribute("perm") == list(first_order(rank)):
        return node.input(0)
    return value.transpose(*last_order(rank))


def _spacing(node: Node, kernel: Value) -> dict[str, Any]:
    """The node's window as attributes for two axes. One axis becomes the width."""
    geometry = windows.of_node(node, node.input(0), node.output, kernel)
    after = geometry.after
    if node.attribute("ceil_mode"):
        after = node.builder.Max(geometry.covered - geometry.image - geometry.before, 0)
    sides, missing = [contents.integers(side) for side in (geometry.before, after)], 2 - geometry.rank
    if sides[0] is None or sides[1] is None:
        raise Miss("its padding depends on a size that is not known")
    return {
        "strides": [1] * missing + geometry.strides,
        "dilations": [1] * missing + geometry.dilations,
        "pads": [amount for side in sides for amount in [0] * missing + side],
    }


def _on_images(x: Value, function: Callable[[Value], Value]) -> Value:
    g = x.builder
    return function(x) if x.rank == 4 else g.Squeeze(function(g.Unsqueeze(x, [1])), [1])


def _is_image(x: Value) -> bool:
    return x.rank in (3, 4) and x.dtype in dtypes.FLOATS


def _is_zero(bias: Value) -> bool:
    if node := made_by(bias, "ConstantOfShape"):
        return node.attribute("value") is None or not node.attribute("value").numpy().any()
    if node := made_by(bias, "Expand", "Cast", "CastLike"):
        return _is_zero(node.input(0))
    return number(bias) == 0


@pattern("convolution", op.Conv())
def _conv(node: Node) -> Value | None:
    g, x, w, bias = node.builder, node.input(0), idioms.widen(node.input(1)), node.optional(2)
    if not _is_image(x) or w.shape is None or w.rank != x.rank:
        raise Miss("it is not known to have one or two spatial axes")
    group, rank, spacing = node.attribute("group"), static_rank(x), _spacing(node, shape_of(w, 2))
    if w.shape[0] in _FEW_CHANNELS and dims.product([w.shape[1], group]) in _FEW_CHANNELS:
        raise Miss("its few channels would not fill a vector")
    is_thin = rank == 4 and group == 1 and w.shape[1] in _FEW_CHANNELS
    as_it_is = is_thin and _behind(x) is None and not made_by(x, "Transpose")
    weights = w if rank == 4 else g.Unsqueeze(w, [2])
    attributes = {"name": node.name, "group": group, "channels_first": int(as_it_is), **spacing}
    y = _on_images(x if as_it_is else _to_last(x, rank), lambda image: CONV_2D(image, weights, **attributes)[0])
    return to_first(y if bias is None or _is_zero(bias) else BATCH_NORM(y, None, idioms.widen(bias))[0])


@pattern("convolution", op.ConvTranspose())
def _transposed_conv(node: Node) -> Value | None:
    g, x, w, bias = node.builder, node.input(0), idioms.widen(node.input(1)), node.optional(2)
    if not _is_image(x) or w.shape is None or w.rank != x.rank:
        raise Miss("it is not known to have one or two spatial axes")
    rank, group, spacing = static_rank(x), node.attribute("group"), _spacing(node, shape_of(w, 2))
    extra = [0] * (4 - rank) + (node.attribute("output_padding") or [0] * (rank - 2))
    if (
        node.attribute("output_shape")
        or node.attribute("auto_pad").startswith("SAME")
        or any(map(ge, extra, spacing["strides"]))
    ):
        raise Miss("it works out its own padding, or adds a whole stride")
    weights, pads = w if rank == 4 else g.Unsqueeze(w, [2]), spacing["pads"]

    def spread(image: Value) -> Value:
        covered = (shape_of(image, 1, 3) - 1) * spacing["strides"] + (shape_of(weights, 2) - 1) * spacing["dilations"]
        sides = covered + [
            more + 1 - before - after for more, before, after in zip(extra, pads[:2], pads[2:], strict=True)
        ]
        shape = g.vector(size_of(image, 0), sides, size_of(w, 1) * group)
        return CONV_2D_TRANSPOSED(image, weights, shape, name=node.name, group=group, **spacing)[0]

    y = _on_images(_to_last(x, rank), spread)
    return to_first(y if bias is None or _is_zero(bias) else BATCH_NORM(y, None, idioms.widen(bias))[0])


@pattern("pooling", op.MaxPool())
def _max_pool(node: Node) -> Value | None:
    x, kernel = node.input(0), node.attribute("kernel_shape")
    if not _is_image(x) or len(node.outputs) > 1:
        raise Miss("it gives indices, or is not known to have one or two spatial axes")
    attributes = {"name": node.name, "kernel_shape": [1, *kernel][-2:], **_spacing(node, node.builder.vector(kernel))}
    return to_first(_on_images(_to_last(x, static_rank(x)), lambda image: MAX_POOL_2D(image, **attributes)[0]))


@pattern("BatchNorm", op.BatchNormalization().where(lambda node: len(node.outputs) == 1))
def _frozen_norm(node: Node) -> Value | None:
    x = node.input(0)
    rows = x if x.rank == 2 else _behind(x)
    if rows is None or node.attribute("training_mode"):
        return None
    return to_first(normalise_rows(node, rows, node.input(3), node.input(4)))


@pattern("global pooling", op["GlobalAveragePool", "ReduceMean"]())
def _mean(node: Node) -> Value | None:
    if (x := _behind(node.input(0))) is None or x.dtype not in dtypes.FLOATS:
        return None
    g, rank = node.builder, static_rank(x)
    if node.op_type == "ReduceMean":
        axes = contents.integers(node.optional(1))
        if not axes or sorted(axis % rank for axis in axes) != list(range(2, rank)):
            return None
    wide, ones = idioms.widen(x), [1] * (rank - 2)
    total = sum_to_shape(wide, g.vector(size_of(x, 0), ones, size_of(x, -1)))
    mean = (total / idioms.product(shape_of(x, 1, -1)).astype(wide)).astype(x)
    if not node.attribute("keepdims", 1):
        return g.Squeeze(mean, list(range(1, rank - 1)))
    return to_first(mean)


@pattern("channels last", op["Cast", "Concat", *table.standard(table.Kind.ELEMENTWISE)]())
def _elementwise(node: Node) -> Value | None:
    rank, given = node.output.rank, [value for value in node.inputs if value is not None]
    if rank is None or not any(value.rank == rank and _behind(value) is not None for value in given):
        return None
    if any(value.shape is None for value in given):
        return None
    attributes: dict[str, Any] = dict(node.attributes)
    if node.op_type == "Concat":
        attributes["axis"] = last_order(rank).index(node.attribute("axis") % rank)

    def moved(value: Value | None) -> Value | None:
        is_number = value is None or (value.rank != rank and set(value.shape or ()) <= {1})
        return value if value is None or is_number else _to_last(value, rank)

    return to_first(node.builder.node(node.op_type, [*map(moved, node.inputs)], attributes, name=node.name).output)


@pattern("channels last", op.Transpose())
def _transpose(node: Node) -> Value | None:
    x = _behind(node.input(0))
    return x if x is not None and node.attribute("perm") == list(last_order(static_rank(x))) else None


@pattern("channels last", op.Shape())
def _shape(node: Node) -> Value | None:
    if (x := _behind(node.input(0))) is None:
        return None
    axes = first_order(static_rank(x))[node.attribute("start") : node.attribute("end")]
    return shape_of(x)[node.builder.vector(axes)]


@pattern("channels last", op.CastLike())
def _cast_like(node: Node) -> Value | None:
    like = _behind(node.input(1))
    return None if like is None else node.input(0).astype(like)


PATTERNS = [_conv, _transposed_conv, _max_pool, _frozen_norm, _mean, _elementwise, _transpose, _shape, _cast_like]
