"""Restates other sliding windows as convolutions over one or two axes, and nearest neighbours as views."""

import operator
from typing import Any

import numpy as np

from ort_ops.ir import Miss, Node, Results, Value, contents, dims, dtypes, idioms, pattern, windows
from ort_ops.ir.formulas import op
from ort_ops.ir.idioms import shape_of, size_of, static_rank
from ort_ops.ir.queries import number


def _pads(node: Node, kernel: Value) -> list[int]:
    geometry = windows.of_node(node, node.input(0), node.output, kernel)
    if (found := contents.integers(node.builder.vector(geometry.before, geometry.after))) is None:
        raise Miss("its padding depends on a size that is not known")
    return found


@pattern("a padded convolution", lambda x, amounts: op.Conv(op.Pad(x, amounts, mode="constant").named("pad")))
def padded_convolution(node: Node, pad: Node, x: Value, amounts: Value) -> Results:
    listed, rank = contents.integers(amounts), x.rank
    is_zero = pad.optional(2) is None or number(pad.input(2)) == 0
    if (
        not is_zero
        or not listed
        or not rank
        or pad.optional(3) is not None
        or node.attribute("auto_pad").startswith("SAME")
    ):
        return None
    if min(listed) < 0 or any(listed[:2] + listed[rank : rank + 2]):
        return None
    pads = np.add(_pads(node, shape_of(node.input(1), 2)), listed[2:rank] + listed[rank + 2 :]).tolist()
    attributes = {**node.attributes, "pads": pads, "auto_pad": None}
    return node.builder.node("Conv", [x, *node.inputs[1:]], attributes, name=node.name).output


def _convolve(x: Value, w: Value, bias: Value | None, pads: list[int], **window: Any) -> Value:
    """The outermost spatial axis joins the batch, and its taps join the channels, until two axes are left."""
    g, spatial = x.builder, static_rank(x) - 2
    if spatial <= 2:
        return g.Conv(x, w, bias, pads=pads, **window)
    taps: Any = (w.shape or ())[2]
    stride, dilation = window["strides"][0], window["dilations"][0]
    padded = idioms.pad(x, pads[:1], pads[spatial : spatial + 1], [2])
    length = size_of(padded, 2) - (taps - 1) * dilation
    seen = g.Concat(
        *(padded[:, :, None, tap * dilation : length + tap * dilation : stride] for tap in range(taps)), axis=2
    )
    count, others = size_of(seen, 3), range(4, spatial + 3)
    planes = seen.transpose(0, 3, 1, 2, *others).reshape(size_of(x, 0) * count, size_of(x, 1) * taps, shape_of(x, 3))
    inner = {**window, "strides": window["strides"][1:], "dilations": window["dilations"][1:]}
    joined = w.reshape(size_of(w, 0), size_of(w, 1) * taps, shape_of(w, 3))
    y = _convolve(planes, joined, bias, pads[1:spatial] + pads[spatial + 1 :], **inner)
    return y.reshape(size_of(x, 0), count, shape_of(y, 1)).transpose(0, 2, 1, *range(3, spatial + 2))


@pattern("convolution", lambda x, w: op.Conv(x, w))
def volume_convolution(node: Node, x: Value, w: Value) -> Results:
    if not x.rank or x.rank < 5 or w.rank != x.rank or x.dtype not in dtypes.FLOATS:
        return None
    if not all(isinstance(size, int) and size > 0 for size in w.shape or ()):
        raise Miss("the shape of its weights is not known")
    spacing = {name: node.attribute(name) or [1] * (x.rank - 2) for name in ("strides", "dilations")}
    return _convolve(x, w, node.optional(2), _pads(node, shape_of(w, 2)), group=node.attribute("group"), **spacing)


@pattern("average pooling", lambda x: op.AveragePool(x))
def average_pool(node: Node, x: Value) -> Results:
    """A depthwise convolution with ones, divided by how many pixels each window counts."""
    g, kernel = node.builder, node.attribute("kernel_shape")
    if (
        x.dtype not in dtypes.FLOATS
        or x.shape is None
        or len(kernel) > 2
        or not isinstance(channels := x.shape[1], int)
    ):
        raise Miss("it is not known to have one or two spatial axes, and how many channels")
    if node.attribute("auto_pad").startswith("SAME"):
        raise Miss("it pads by itself")
    geometry, pads = windows.of_node(node, x, node.output, g.vector(kernel)), _pads(node, g.vector(kernel))
    image, is_plain = contents.integers(geometry.image), not any(pads) and set(geometry.dilations) == {1}
    if is_plain and image and node.attribute("ceil_mode") and all(map(operator.ge, kernel, image)):
        return x.mean(range(2, len(x.shape)), keepdims=True)
    overhang = contents.integers(geometry.covered - geometry.image - geometry.before - geometry.after)
    if (node.attribute("ceil_mode") and overhang is None) or np.prod(kernel) > windows.MOST_TAPS or channels <= 4:
        raise Miss("it rounds up a size that is not known, or has too many taps or too few channels")
    is_whole = max(overhang or [0]) <= 0
    is_even = is_whole and (node.attribute("count_include_pad") or not any(pads))
    pads = pads if is_whole else np.add(pads, [0] * len(kernel) + np.maximum(overhang, 0).tolist()).tolist()
    ones = g.constant(np.ones((channels, 1, *kernel)), x.dtype)
    total = g.Conv(
        x, ones, group=channels, pads=pads, strides=geometry.strides, dilations=geometry.dilations, name=node.name
    )
    if is_even:
        return total * (1 / int(np.prod(kernel)))
    geometry.count = shape_of(total, 2)
    return total / geometry.pixels_seen(bool(node.attribute("count_include_pad"))).astype(total)


@pattern("nearest neighbours", lambda x: op.Resize(x, mode="nearest"))
def repeated_pixels(node: Node, x: Value) -> Results:
    how = node.attribute("coordinate_transformation_mode"), node.attribute("nearest_mode")
    is_repeat = how == ("asymmetric", "floor") or (how[0].endswith("half_pixel") and how[1].startswith("round"))
    if (
        not is_repeat
        or x.shape is None
        or node.attribute("axes")
        or node.attribute("keep_aspect_ratio_policy") != "stretch"
    ):
        return None
    scales, sizes = node.optional(2), node.optional(3)
    if (
        sizes is not None
        and sizes.known is not None
        and sizes.known.size
        and None not in (wanted := sizes.known.tolist())
    ):
        factors: list[Any] = [dims.quotient([after], [before]) for after, before in zip(wanted, x.shape, strict=True)]
    elif scales is not None and scales.known is not None and scales.known.size:
        factors = [int(scale) if scale % 1 == 0 else None for scale in scales.known]
    else:
        return None
    if not all(isinstance(factor, int) and factor > 0 for factor in factors):
        return None
    g, places = node.builder, [2 * axis + 1 for axis in range(len(factors))]
    return g.Expand(g.Unsqueeze(x, places), [n for factor in factors for n in (1, factor)]).reshape(
        shape_of(x) * factors
    )


PATTERNS = [volume_convolution, average_pool, repeated_pixels]
