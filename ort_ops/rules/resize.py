"""Resize.

It works on each axis apart, and each output reads a few neighbouring inputs. Rather than restate every
mode's arithmetic, the rule resizes test signals with the node's own attributes to learn which inputs
those are and their weights. The gradient therefore matches whatever the runtime computed. Plain linear
interpolation is common enough for a faster rule of its own.
"""

from typing import Any

import numpy as np

from ort_ops.errors import GradientError
from ort_ops.ir import Gradients, Node, Value, contents, dtypes, idioms, rule
from ort_ops.ir.idioms import shape_of, size_of
from ort_ops.rules.indexing import ungather
from ort_ops.rules.interpolation import Interpolation, is_plainly_linear

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}


def _given(node: Node, index: int) -> Value | None:
    value = node.optional(index)
    return None if value is None or value.shape == (0,) else value


def _crops(node: Node) -> bool:
    return node.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"


def _keeps_aspect(node: Node) -> bool:
    return node.attribute("keep_aspect_ratio_policy") != "stretch" and _given(node, 3) is not None


def _is_untouched(node: Node, position: int, axis: int) -> bool:
    x, sizes = node.input(0), _given(node, 3)
    if _crops(node) or _keeps_aspect(node):
        return False
    if sizes is None:
        return (scales := node.input(2).known) is not None and scales[position] == 1
    entries = contents.entries(sizes)
    return entries is not None and x.shape is not None and entries[position] == x.shape[axis]


def _respond(node: Node, signals: Value, position: int, axes: list[int]) -> Value:
    """Resize each row of [signals, length] as the node resizes the axis at this position of `axes`."""
    g, x, sizes = node.builder, node.input(0), _given(node, 3)
    attributes: dict[str, Any] = {**node.attributes, "extrapolation_value": 0.0, "axes": None}
    # ONNX Runtime merely copies when no size changes, so the spare last axis changes if any of the node's does.
    spare_in, spare_out = g.vector(1), g.vector(g.Min(idioms.count(~shape_of(x).equal(shape_of(node.output))), 1) + 1)
    roi = scales = wanted = None
    if _crops(node):
        ends = node.input(1).astype(dtypes.FLOAT)
        roi = g.Concat([0, 0], ends[[position]], [0, 1, 1], ends[[len(axes) + position]], [1], axis=0)
    if sizes is None:
        scales = g.Concat([1, 1], node.input(2)[[position]], spare_out.astype(dtypes.FLOAT), axis=0)
    elif _keeps_aspect(node):
        # The spare axis becomes the one whose ratio the policy picks.
        pick = g.ArgMin if node.attribute("keep_aspect_ratio_policy") == "not_larger" else g.ArgMax
        before = shape_of(x)[axes]
        deciding = pick(sizes.astype(dtypes.FLOAT) / before.astype(dtypes.FLOAT))
        spare_in, wanted, attributes["axes"] = before[deciding], g.vector(sizes[position], sizes[deciding]), [2, 3]
        roi = None if roi is None else roi[[2, 3, 6, 7]]
    else:
        wanted = g.vector(size_of(signals, 0), 1, sizes[position], spare_out)
    image = g.Expand(signals[:, None, :, None], g.vector(spare_in))
    return g.node("Resize", [image, roi, scales, wanted], attributes).output[:, 0, :, 0]


def _undo_axis(node: Node, dy: Value, position: int, axes: list[int]) -> Value:
    g, x, axis = node.builder, node.input(0), axes[position]
    length, period = size_of(x, axis), g.vector(_TAPS[node.attribute("mode")])
    if node.attribute("antialias"):
        period = g.Min(period * 2 * (length / g.Max(size_of(dy, axis), 1) + 1) + 2, length)
    # Comb c is 1 at every input that is c modulo the period, so an output reads at most one of its teeth.
    inputs, combs = idioms.arange(length), idioms.arange(period)[:, None]
    teeth = g.Mod(inputs, period).equal(combs).astype(dtypes.FLOAT)
    responses = _respond(node, g.Concat(teeth, teeth * (inputs / period).astype(teeth), axis=0), position, axes)
    weight = responses[:period]
    tooth = g.Round(responses[period:] / g.Where(weight.equal(0), 1, weight)).astype(dtypes.INT64)
    source = g.Max(g.Min(tooth * period + combs, length - 1), 0)
    trailing = [None] * (idioms.static_rank(x) - 1 - axis)
    shares = g.Unsqueeze(dy, [axis]) * weight.astype(dy)[(..., *trailing)]
    like = idioms.full(g.vector(shape_of(dy, 0, axis), length, shape_of(dy, axis + 1)), 0, dy)
    return ungather(shares, source, like, axis)


@rule("Resize")
def resize(node: Node, dy: Value) -> Gradients:
    rank = idioms.static_rank(node.input(0))
    axes = [axis % rank for axis in node.attribute("axes") or range(rank)]
    d_x = idioms.widen(dy)
    for position in np.argsort(axes).tolist():
        if not _is_untouched(node, position, axes[position]):
            is_plain = is_plainly_linear(node)
            d_x = (
                Interpolation(node, axes[position], size_of(dy, axes[position])).backward(d_x)
                if is_plain
                else _undo_axis(node, d_x, position, axes)
            )

    def refuse() -> None:
        raise GradientError("no gradient rule for its `roi` and `scales` inputs")

    is_stepwise = node.attribute("mode") == "nearest"
    return [
        d_x.astype(dy),
        refuse if _crops(node) and not is_stepwise else None,
        refuse if _given(node, 2) is not None and not is_stepwise else None,
    ]
