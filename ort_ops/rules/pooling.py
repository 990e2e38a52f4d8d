"""Pooling. A tie in a maximum goes to the first element, as in PyTorch."""

import math

import ml_dtypes

from ort_ops.errors import GradientError
from ort_ops.ir import Gradients, Node, Value, contents, dtypes, idioms, rule, windows
from ort_ops.ir.idioms import masked, reshape_like, shape_of, size_of
from ort_ops.ir.window_sizes import pinned
from ort_ops.ir.windows import Windows, flatten_image
from ort_ops.rules.layout import scatter_flat


@rule("MaxPool")
def max_pool(node: Node, dy: Value, d_indices: None = None) -> Gradients:
    g, x, y = node.builder, node.input(0), pinned(node.output)
    if node.attribute("storage_order"):
        chosen = g.node("MaxPool", [x], {**node.attributes, "storage_order": 0}, 2).outputs[1]
    else:
        chosen = node.extra_output(1, dtypes.INT64, y.shape)
    # ONNX Runtime gives no valid position for a window with nothing above the lowest number.
    found = y > float(ml_dtypes.finfo((x.dtype or dtypes.FLOAT).numpy()).min)
    return [scatter_flat(masked(dy, found), masked(pinned(chosen), found), x)]


@rule("MaxUnpool")
def max_unpool(node: Node, dy: Value) -> Gradients:
    """Where an index repeats, the last element is the one that was written."""
    g, indices, flat = node.builder, node.input(1).reshape(-1), dy.reshape(-1)
    order = idioms.positions(indices) + 1
    written = g.ScatterElements(idioms.repeated(0, shape_of(flat)), indices, order, reduction="max")[indices].equal(
        order
    )
    return [reshape_like(masked(flat[indices], written), node.input(0))]


def _geometry(node: Node, dy: Value) -> Windows:
    spacings = zip(node.attribute("strides") or (), node.attribute("dilations") or (), strict=False)
    if node.attribute("auto_pad").startswith("SAME") and any(min(pair) > 1 for pair in spacings):
        raise GradientError("runtimes disagree on SAME padding that is both strided and dilated; give `pads` instead")
    return windows.of_node(node, node.input(0), dy, node.builder.vector(node.attribute("kernel_shape")))


def _spread_evenly(geometry: Windows, per_window: Value, x: Value) -> Value:
    """For each element of `x`, the sum over the windows that hold it."""
    g = x.builder
    if math.prod(contents.integers(geometry.kernel)) > windows.MOST_TAPS:
        for axis in reversed(range(geometry.rank)):  # each turn takes the last axis to the front of the image
            spread = per_window @ geometry.membership(axis).astype(x)
            per_window = spread.transpose(0, 1, geometry.rank + 1, *range(2, geometry.rank + 1))
        return per_window
    planes = per_window.reshape(idioms.product(shape_of(x, 0, 2)), 1, geometry.count)
    return reshape_like(geometry.spread(planes, idioms.full(g.vector(1, 1, geometry.kernel), 1, x)), x)


@rule("AveragePool")
def average_pool(node: Node, dy: Value) -> Gradients:
    geometry = _geometry(node, dy)
    divisor = geometry.pixels_seen(bool(node.attribute("count_include_pad")))
    return [_spread_evenly(geometry, dy / divisor.astype(dy), node.input(0))]


def _norm_factors(node: Node, dy: Value) -> tuple[Value, Value]:
    """The gradient of a p-norm, as a factor per element and a factor per norm. It is 0 at the origin."""
    g, x, y, p = node.builder, node.input(0), pinned(node.output), node.attribute("p")
    if p == 1:
        return g.Sign(x), dy
    safe = g.Where(y.equal(0), 1, y)
    return (x, dy / safe) if p == 2 else (g.Sign(x) * abs(x) ** (p - 1), dy / safe ** (p - 1))


@rule("LpPool")
def lp_pool(node: Node, dy: Value) -> Gradients:
    per_element, per_window = _norm_factors(node, dy)
    return [per_element * _spread_evenly(_geometry(node, dy), per_window, node.input(0))]


@rule("GlobalLpPool")
def global_lp_pool(node: Node, dy: Value) -> Gradients:
    return [node.builder.Mul(*_norm_factors(node, dy))]


@rule("GlobalAveragePool")
def global_average_pool(node: Node, dy: Value) -> Gradients:
    x, wide = node.input(0), idioms.widen(dy)
    return [idioms.expand((wide / idioms.product(shape_of(x, 2)).astype(wide)).astype(dy), shape_of(x))]


@rule("GlobalMaxPool")
def global_max_pool(node: Node, dy: Value) -> Gradients:
    g, planes = node.builder, flatten_image(node.input(0))
    is_first_maximum = g.ArgMax(planes, axis=2).equal(idioms.arange(size_of(planes, 2)))
    return [reshape_like(masked(flatten_image(dy), is_first_maximum), node.input(0))]
