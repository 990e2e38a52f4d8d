"""Operators that read an image at computed coordinates, spelled out so that they can be differentiated."""

from typing import Any

import numpy as np

from ort_ops.ir import Gradients, Node, Value, dtypes, expansion, idioms, rule, windows
from ort_ops.ir.idioms import shape_of, size_of, widen
from ort_ops.rules.taps import Taps, taps, weighted_pixels


@expansion("GridSample")
def grid_sample(node: Node) -> list[Value]:
    x, grid = widen(node.input(0)), node.input(1)
    rank = (grid.rank or idioms.static_rank(x)) - 2
    aligned, padding = bool(node.attribute("align_corners")), node.attribute("padding_mode")
    points = grid.astype(x).reshape(size_of(grid, 0), idioms.product(shape_of(grid, 1, -1)), rank)
    per_axis = []
    for axis in range(rank):
        size, unit = size_of(x, 2 + axis), points[..., rank - 1 - axis] + 1
        coordinate = unit / 2 * (size - 1).astype(x) if aligned else (unit * size.astype(x) - 1) / 2
        along = taps(coordinate, node.attribute("mode").removeprefix("bi"))
        if padding == "reflection":
            per_axis.append(along.reflected(size, about_centres=aligned))
        else:
            per_axis.append(along.clamped(size) if padding == "border" else along.zero_outside(size))
    samples = weighted_pixels(x, idioms.arange(size_of(x, 0))[:, None], per_axis).sum(2)
    return [samples.transpose(0, 2, 1).reshape(shape_of(x, 0, 2), shape_of(grid, 1, -1)).astype(node.input(0))]


@rule("AffineGrid")
def affine_grid(node: Node, dy: Value) -> Gradients:
    g, theta, size = node.builder, widen(node.input(0)), node.input(1)
    rank, point_count = size_of(theta, 1), idioms.product(size[2:])
    identity = idioms.arange(rank)[None, :, None].equal(idioms.arange(rank + 1)).astype(theta)
    points = g.node("AffineGrid", [identity, g.vector(1, size[1:])], node.attributes).output.reshape(point_count, rank)
    homogeneous = g.Concat(points, idioms.full(g.vector(point_count, 1), 1, theta), axis=1)
    return [(widen(dy).reshape(size_of(theta, 0), point_count, rank).transpose(0, 2, 1) @ homogeneous).astype(dy)]


@expansion("DeformConv")
def deform_conv(node: Node) -> list[Value]:
    g = node.builder
    x, kernel, offset, bias, mask = (widen(node.optional(index)) for index in range(5))
    geometry = windows.of_node(node, x, offset, shape_of(kernel, 2))
    groups, offset_groups, rank = node.attribute("group"), node.attribute("offset_group"), geometry.rank
    batch, tap_count, window_count = size_of(x, 0), idioms.product(geometry.kernel), idioms.product(geometry.count)
    images = x.reshape(batch * offset_groups, size_of(x, 1) / offset_groups, geometry.image)
    shifts = offset.reshape(size_of(images, 0), tap_count, rank, window_count)
    per_axis = []
    for axis in range(rank):
        everywhere = g.Expand(geometry.placed_coordinates(axis), g.vector(geometry.kernel, geometry.count))
        coordinate = everywhere.reshape(tap_count, window_count).astype(x) + shifts[:, :, axis]
        per_axis.append(taps(coordinate, "linear").zero_outside(geometry.image[axis]))
    samples = weighted_pixels(images, idioms.arange(size_of(images, 0))[:, None, None], per_axis).sum(3)
    if mask is not None:
        samples *= mask.reshape(shape_of(samples, 0, 3), 1)
    depth = size_of(kernel, 1) * tap_count
    columns = samples.transpose(0, 3, 1, 2).reshape(batch, groups, depth, window_count)
    y = (kernel.reshape(groups, size_of(kernel, 0) / groups, depth) @ columns).reshape(
        batch, size_of(kernel, 0), window_count
    )
    y = y if bias is None else y + bias[:, None]
    return [y.reshape(shape_of(y, 0, 2), geometry.count).astype(node.input(0))]


def _bin_taps(node: Node, start: Value, end: Value, bins: int, size: Value) -> tuple[Taps, Value]:
    """One axis of RoiAlign: taps as [regions, bins, samples, 2], and how much each sample counts."""
    g, scale = node.builder, node.attribute("spatial_scale")
    is_half_pixel = node.attribute("coordinate_transformation_mode") == "half_pixel"
    extent = (end - start) * scale
    step = ((extent if is_half_pixel else g.Max(extent, 1)) / bins)[:, None, None]
    ratio = node.attribute("sampling_ratio")
    count = idioms.ones_like(step) * ratio if ratio > 0 else g.Ceil(step)
    sample = idioms.arange(g.Max(count.max(), 1).astype(dtypes.INT64)).astype(start)
    within = np.arange(bins)[:, None] + (sample + 0.5) / g.Max(count, 1)
    coordinate = (start * scale - 0.5 * is_half_pixel)[:, None, None] + within * step
    along = taps(coordinate, "linear").clamped(size)
    limit = size.astype(start)
    # Outside the outermost pixel centres all the weight is on one tap, which matters to the maximum.
    weight = g.Where(((coordinate <= 0) | (coordinate >= limit - 1))[..., None], [1, 0], along.weight)
    inside = (coordinate >= -1) & (coordinate <= limit)
    return Taps(along.index, idioms.masked(weight, inside[..., None])), (sample < count).astype(start) / g.Max(count, 1)


@expansion("RoiAlign")
def roi_align(node: Node) -> list[Value]:
    g, x = node.builder, widen(node.input(0))
    boxes = node.input(1).astype(x)
    rows, row_share = _bin_taps(node, boxes[:, 1], boxes[:, 3], node.attribute("output_height"), size_of(x, 2))
    columns, column_share = _bin_taps(node, boxes[:, 0], boxes[:, 2], node.attribute("output_width"), size_of(x, 3))
    as_rows, as_columns = np.s_[:, :, None, :, None], np.s_[:, None, :, None, :]
    per_axis = [Taps(along.index[key], along.weight[key]) for along, key in ((rows, as_rows), (columns, as_columns))]
    # [regions, bin rows, bin columns, sample rows, sample columns, taps, channels]
    pixels = weighted_pixels(x, node.input(2)[:, None, None, None, None], per_axis)
    share = (row_share[as_rows] * column_share[as_columns])[..., None, None]
    pooled = (
        (pixels * share).sum([3, 4, 5])
        if node.attribute("mode") == "avg"
        else g.Where(share > 0, pixels, -np.inf).max([3, 4, 5])
    )
    return [pooled.transpose(0, 3, 1, 2).astype(node.input(0))]


def _in_bin(node: Node, first: Value, last: Value, bins: int, size: Value) -> Value:
    """One axis of MaxRoiPool: which pixels each bin holds, as [regions, bins, size]."""
    g, scale = node.builder, node.attribute("spatial_scale")
    start, end = ((g.Sign(edge) * g.Floor(abs(edge) * scale + 0.5))[:, None, None] for edge in (first, last))
    step, number = g.Max(end - start + 1, 1) / bins, g.operand(np.arange(bins)[:, None], like=first)
    pixel = idioms.arange(size).astype(first)
    return (pixel >= g.Floor(number * step) + start) & (pixel < g.Ceil((number + 1) * step) + start)


@expansion("MaxRoiPool")
def max_roi_pool(node: Node) -> list[Value]:
    g, x, boxes = node.builder, node.input(0), node.input(1)
    pooled: Any = x[boxes[:, 0].astype(dtypes.INT64)]
    for axis, bins in enumerate(node.attribute("pooled_shape")):
        inside = _in_bin(node, boxes[:, 2 - axis], boxes[:, 4 - axis], bins, size_of(x, 2 + axis))
        lines = pooled.transpose(0, 1, 3, 2)[:, :, :, None]
        pooled = g.Where(inside[:, None, None], lines, -np.inf).max(4)
    return [idioms.masked(pooled, pooled > -np.inf)]
