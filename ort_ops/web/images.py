"""Our image operators in the forms that ONNX Runtime's own kernels run fastest, which have channels first."""

from dataclasses import asdict
from typing import Any

import numpy as np

from ort_ops.ir import Node, Results, Value, contents, dtypes, idioms, pattern
from ort_ops.ir.formulas import op, ours
from ort_ops.ir.idioms import reshape_like, shape_of, size_of
from ort_ops.ir.windows import Windows, flatten_image
from ort_ops.ops import batch_norm as norm
from ort_ops.ops.conv2d import CONV_2D, CONV_2D_GRAD
from ort_ops.ops.image_windows import SPACING, TO_FIRST, TO_LAST, Spacing, as_planes
from ort_ops.ops.max_pool2d import MAX_POOL_2D, MAX_POOL_2D_GRAD
from ort_ops.web.wide_convolution import Pointwise, wide_convolution

_THIN = 16  # fewer channels than this leave a matrix product's vectors half empty


def _spacing(attributes: dict[str, Any]) -> Spacing:
    return Spacing(**{name: attributes[name] for name in SPACING})


def _wide(x: Value, w: Value, attributes: dict[str, Any]) -> Pointwise | None:
    if attributes["channels_first"]:
        return None
    return wide_convolution(idioms.widen(x), w, _spacing(attributes), attributes["group"])


def _like(node: Node, *results: Value) -> list[Value]:
    return [result.astype(output) for result, output in zip(results, node.outputs, strict=True)]


def _thin_kernel_gradient(geometry: Windows, x: Value, dy: Value, w: Value, group: int) -> Value:
    """One product for each group, with all taps side by side."""
    patches = idioms.pad(flatten_image(x).transpose(1, 2, 0), [0], [1], [1])[:, geometry.positions()]
    rows = idioms.product(shape_of(patches, 2))
    seen = patches.reshape(group, idioms.product(shape_of(w, 1)), rows)
    slopes = flatten_image(dy).transpose(1, 2, 0).reshape(group, size_of(w, 0) / group, rows)
    return reshape_like(slopes @ seen.transpose(0, 2, 1), w)


@pattern("convolution", ours.Conv2d())
def convolution(node: Node) -> Results:
    x, attributes = node.input(0), CONV_2D.arguments(node)[1]
    if wide := _wide(x, node.input(1), attributes):
        return _like(node, wide.output())
    planes = idioms.widen(x) if attributes["channels_first"] else as_planes(x)
    y = node.builder.Conv(planes, node.input(1), group=attributes["group"], **asdict(_spacing(attributes)))
    return _like(node, y.transpose(*TO_LAST))


@pattern("convolution", ours.Conv2dGrad())
def convolution_gradient(node: Node) -> Results:
    dy, x, w, attributes = node.input(0), node.input(1), node.input(2), CONV_2D_GRAD.arguments(node)[1]
    if wide := _wide(x, w, attributes):
        return _like(node, *wide.gradients(idioms.widen(dy)))
    dy = as_planes(dy)
    x, group = idioms.widen(x) if attributes["channels_first"] else as_planes(x), attributes["group"]
    geometry = _spacing(attributes).windows(shape_of(x, 2), shape_of(w, 2))
    d_x = geometry.spread(dy, w, group)
    is_thin = (contents.integers(size_of(w, 1)) or [_THIN])[0] < _THIN
    d_w = (_thin_kernel_gradient if is_thin else Windows.kernel_gradient)(geometry, x, dy, w, group)
    return _like(node, d_x if attributes["channels_first"] else d_x.transpose(*TO_LAST), d_w)


@pattern("pooling", ours.MaxPool2d())
def pooling(node: Node) -> Results:
    """In place of Argmax stands each window's choice as a position in the flat image, or -1, for the gradient below."""
    g, x, ((_, *vectors), attributes) = node.builder, node.input(0), MAX_POOL_2D.arguments(node)
    window = {"kernel_shape": attributes["kernel_shape"], **asdict(_spacing(attributes))}
    keys = as_planes(norm.normalised(x, vectors, attributes["epsilon"]))
    y, flat = g.node("MaxPool", [keys], window, 2).outputs
    found = (y > np.finfo(np.float32).min).astype(dtypes.INT64)
    places = ((flat + 1) * found - 1).reshape(-1)
    chosen = reshape_like(g.GatherElements(as_planes(x).reshape(-1), places), y)
    y, chosen = (each.transpose(*TO_LAST).astype(x) for each in (g.Relu(y) if attributes["relu"] else y, chosen))
    return [y, reshape_like(places, y).astype(node.outputs[1]), chosen]


@pattern("pooling", lambda dy, places: ours.MaxPool2dGrad(dy, op.Cast(op.Reshape(places))))
def pooling_gradient(node: Node, places: Value) -> Results:
    g, ((_, _, _, x, *vectors), attributes) = node.builder, MAX_POOL_2D_GRAD.arguments(node)
    dy, sizes = as_planes(node.input(0)), node.input(2)[list(TO_FIRST)]
    zeros = idioms.full(idioms.product(sizes), 0, dy)
    sums = g.ScatterElements(zeros, places, dy.reshape(-1) * (places >= 0).astype(dy), reduction="add")
    d_x = sums.reshape(sizes).transpose(*TO_LAST)
    return _like(node, d_x if x is None else d_x + norm.through_statistics(x, vectors, attributes["epsilon"]))


OPERATORS = [convolution, convolution_gradient, pooling, pooling_gradient]
