"""Operators that only rearrange, repeat or drop elements."""

import numpy as np

from ort_ops.ir import Gradients, Node, Value, contents, idioms, rule
from ort_ops.ir.idioms import reshape_like, shape_of, size_of
from ort_ops.ops.index_add import index_add
from ort_ops.ops.sum_to_shape import sum_to_shape, unbroadcast

_SMALL_STEP = 64


def by_positions(node: Node, dy: Value) -> Value:
    """The gradient of the first input of any node whose outputs are copies of its elements.

    Running the node on the elements' positions shows where each output came from.
    """
    g, x = node.builder, node.input(0)
    positions = idioms.positions(x)
    return scatter_flat(dy, g.node(node.op_type, [positions, *node.inputs[1:]], node.attributes).output, x)


def scatter_flat(updates: Value, positions: Value, like: Value) -> Value:
    """Zeros in the shape of `like`, plus each update at its flat position."""
    return reshape_like(index_add(updates.reshape(-1), positions.reshape(-1), like.builder.Size(like)), like)


@rule("Reshape")
@rule("Flatten")
@rule("Squeeze")
@rule("Unsqueeze")
def reshape(node: Node, dy: Value) -> Gradients:
    return [reshape_like(dy, node.input(0))]


@rule("Transpose")
def transpose(node: Node, dy: Value) -> Gradients:
    return [dy.transpose(*np.argsort(node.attribute("perm", [])).tolist())]


@rule("Expand")
def expand(node: Node, dy: Value) -> Gradients:
    return [unbroadcast(dy, node.input(0))]


def _interleave(a: Value, b: Value) -> Value:
    return a.builder.Concat(a[:, None], b[:, None], axis=1).reshape(-1)


@rule("Tile")
def tile(node: Node, dy: Value) -> Gradients:
    x, repeats = node.input(0), node.input(1)
    tiles = dy.reshape(_interleave(repeats, shape_of(x)))
    return [reshape_like(sum_to_shape(tiles, _interleave(idioms.repeated(1, idioms.rank_of(x)), shape_of(x))), x)]


@rule("Concat")
def concat(node: Node, dy: Value) -> Gradients:
    g, axis, count = node.builder, node.attribute("axis"), len(node.inputs)
    sizes = g.vector(*(size_of(node.input(index), axis) for index in range(count)))
    return g.node("Split", [dy, sizes], {"axis": axis}, count).outputs


@rule("Split")
def split(node: Node, *gradients: Value | None) -> Gradients:
    parts = (idioms.zeros_like(y) if dy is None else dy for y, dy in zip(node.outputs, gradients, strict=True))
    return [node.builder.Concat(*parts, axis=node.attribute("axis"))]


def _spaced_out(x: Value, axis: int, step: int, most: Value) -> Value:
    """With zeros after each element along the axis, so that they lie `step` apart, or `most` if that is less."""
    if step == 1:
        return x
    apart = x.builder.vector(step) if step <= _SMALL_STEP else x.builder.Min(x.builder.Max(most, 1), step)
    padded = idioms.pad(x.builder.Unsqueeze(x, [axis + 1]), [0], apart - 1, [axis + 1])
    return padded.reshape(shape_of(x, 0, axis), size_of(x, axis) * apart, shape_of(x, axis + 1))


@rule("Slice")
def slice_(node: Node, dy: Value) -> Gradients:
    g, x, starts = node.builder, node.input(0), node.builder.vector(node.input(1))
    axes = idioms.arange(shape_of(starts)) if node.optional(3) is None else g.vector(node.input(3))
    steps = [1] if node.optional(4) is None else contents.integers(node.input(4))
    listed = contents.integers(axes)
    if steps is not None and set(steps) == {-1}:
        before, after = shape_of(x)[axes], shape_of(dy)[axes]
        first = g.Min(g.Max(g.Where(starts < 0, starts + before, starts), 0), before - 1) + 1 - after
        turned = g.Slice(dy, steps, [np.iinfo(np.int64).min] * len(steps), axes, steps)
        return [idioms.pad(turned, first, before - first - after, axes)]
    if steps is None or (set(steps) != {1} and (min(steps, default=0) < 1 or listed is None or dy.rank is None)):
        return [by_positions(node, dy)]
    for axis, step in zip(listed, steps, strict=True) if set(steps) != {1} else ():
        dy = _spaced_out(dy, axis % idioms.static_rank(dy), step, size_of(x, axis))
    before, after = shape_of(x)[axes], shape_of(dy)[axes]
    first = g.Min(g.Max(g.Where(starts < 0, starts + before, starts), 0), before)
    return [idioms.pad(dy, first, before - first - after, axes)]


@rule("Pad")
def pad(node: Node, dy: Value) -> Gradients:
    g, pads, axes = node.builder, node.input(1), node.optional(3)
    if node.attribute("mode") != "constant":
        source = g.Pad(idioms.positions(node.input(0)), pads, None, axes, mode=node.attribute("mode"))
        return [scatter_flat(dy, source, node.input(0)), None, None]

    def d_value() -> Value:
        is_padding = g.Pad(idioms.zeros_like(node.input(0)), pads, 1, axes)
        return reshape_like((dy * is_padding).sum(), node.input(2))

    half = shape_of(pads) / 2
    return [idioms.pad(dy, -pads[:half], -pads[half:], axes), None, d_value]


@rule("CenterCropPad")
def center_crop_pad(node: Node, dy: Value) -> Gradients:
    axes, shape = node.attribute("axes"), shape_of(node.input(0))
    return [node.builder.CenterCropPad(dy, shape if axes is None else shape[axes], axes=axes)]


@rule("Trilu")
def trilu(node: Node, dy: Value) -> Gradients:
    return [node.builder.Trilu(dy, node.optional(1), upper=node.attribute("upper"))]


@rule("DepthToSpace")
def depth_to_space(node: Node, dy: Value) -> Gradients:
    x, block = node.input(0), node.attribute("blocksize")
    tiles = dy.reshape(shape_of(dy, 0, 2), size_of(x, 2), block, size_of(x, 3), block)
    order = (0, 3, 5, 1, 2, 4) if node.attribute("mode") == "DCR" else (0, 1, 3, 5, 2, 4)
    return [reshape_like(tiles.transpose(*order), x)]


@rule("SpaceToDepth")
def space_to_depth(node: Node, dy: Value) -> Gradients:
    x, block = node.input(0), node.attribute("blocksize")
    if node.attribute("mode", "DCR") == "DCR":
        tiles = dy.reshape(size_of(x, 0), block, block, size_of(x, 1), shape_of(dy, 2)).transpose(0, 3, 4, 1, 5, 2)
    else:
        tiles = dy.reshape(shape_of(x, 0, 2), block, block, shape_of(dy, 2)).transpose(0, 1, 4, 2, 5, 3)
    return [reshape_like(tiles, x)]


@rule("ReverseSequence")
def reverse_sequence(node: Node, dy: Value) -> Gradients:
    return [node.builder.node("ReverseSequence", [dy, node.input(1)], node.attributes).output]


@rule("Range")
def range_(node: Node, dy: Value) -> Gradients:
    steps = idioms.arange(shape_of(dy)).astype(dy)
    return [reshape_like(dy.sum(), node.input(0)), None, reshape_like((dy * steps).sum(), node.input(2))]


@rule("OneHot")
def one_hot(node: Node, dy: Value) -> Gradients:
    g, values = node.builder, node.input(2)
    is_on = g.node("OneHot", [*node.inputs[:2], g.operand([0, 1], like=values)], node.attributes).output
    return [None, None, g.Concat((dy * (1 - is_on)).sum()[None], (dy * is_on).sum()[None], axis=0)]
