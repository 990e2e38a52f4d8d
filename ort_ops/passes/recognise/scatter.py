"""Lookups, and sums by index as graph networks write them. ONNX Runtime's own add in an order that varies."""

import numpy as np

from ort_ops.ir import Node, Results, Value, contents, dtypes, idioms, made_by, pattern
from ort_ops.ir.formulas import op
from ort_ops.ir.idioms import shape_of, size_of
from ort_ops.ops.index_add import index_add


def _rows(indices: Value) -> Value | None:
    """One index for each row, if all of a row's are the same."""
    source = node.input(0) if (node := made_by(indices, "Expand")) else indices
    is_column = source.shape is not None and source.rank == indices.rank and set(source.shape[1:]) <= {1}
    return idioms.expand(source.reshape(-1), size_of(indices, 0)) if is_column else None


@pattern("a sum by index", lambda data, indices, updates: op.ScatterElements(data, indices, updates, reduction="add"))
def added_elements(node: Node, data: Value, indices: Value, updates: Value) -> Results:
    if (
        data.dtype not in dtypes.FLOATS
        or not data.shape
        or not updates.shape
        or node.attribute("axis") % len(data.shape)
    ):
        return None
    if data.shape[1:] != updates.shape[1:] or (rows := _rows(indices)) is None:
        return None
    return data + index_add(updates, rows, size_of(data, 0))


@pattern("a sum by index", lambda data, indices, updates: op.ScatterND(data, indices, updates, reduction="add"))
def added_slices(node: Node, data: Value, indices: Value, updates: Value) -> Results:
    if data.dtype not in dtypes.FLOATS or not indices.shape or indices.shape[-1] != 1:
        return None
    rows = indices.reshape(node.builder.Size(indices))
    return data + index_add(updates.reshape(shape_of(rows), shape_of(data, 1)), rows, size_of(data, 0))


@pattern("a lookup", lambda data, indices: op.GatherND(data, indices, batch_dims=0))
def looked_up_rows(node: Node, data: Value, indices: Value) -> Results:
    fits = data.dtype in dtypes.FLOATS and indices.shape and indices.shape[-1] == 1
    return node.builder.Gather(data, node.builder.Squeeze(indices, [-1]), name=node.name) if fits else None


@pattern("a lookup", lambda data, source: op.GatherElements(data, op.Expand(source)))
def looked_up_slices(node: Node, data: Value, source: Value) -> Results:
    """Along axes that the indices are only repeated over, whole slices move. The gradient then sorts far fewer."""
    g, indices = node.builder, node.input(1)
    if data.dtype not in dtypes.FLOATS or not data.rank or source.shape is None:
        return None
    axis, own = node.attribute("axis") % data.rank, (1,) * (data.rank - len(source.shape)) + source.shape
    if not (repeated := [each for each in range(data.rank) if each != axis and own[each] == 1]):
        return None
    others = [each for each in range(data.rank) if each not in repeated]
    sizes = [size_of(indices, each) for each in range(data.rank)]
    chosen = idioms.expand(source, g.vector(*(1 if each in repeated else size for each, size in enumerate(sizes))))
    chosen = g.Squeeze(chosen, repeated).astype(dtypes.INT64)
    length, row = size_of(data, axis), g.constant(0)
    for place, each in enumerate(others):
        along = idioms.arange(sizes[each])[(..., *[None] * (len(others) - 1 - place))]
        row = row * size_of(data, each) + (g.Where(chosen < 0, chosen + length, chosen) if each == axis else along)
    rows = idioms.product(shape_of(data)[others])
    table = g.Slice(data, [0] * len(repeated), shape_of(indices)[repeated], repeated).transpose(*others, *repeated)
    found = table.reshape(rows, shape_of(table, len(others)))[
        g.Where((chosen < -length) | (chosen >= length), rows, row)
    ]
    return found.transpose(*np.argsort([*others, *repeated]).tolist())


@pattern("a mirrored border", lambda x, pads: op.Pad(x, pads).where(lambda node: node.attribute("mode") != "constant"))
def copied_border(node: Node, x: Value, pads: Value) -> Results:
    """As a lookup along each axis, its gradient need not sort every element."""
    g, mode, margins = node.builder, node.attribute("mode"), contents.integers(pads)
    axes = range(x.rank or 0) if node.optional(3) is None else contents.integers(node.input(3))
    if x.dtype not in dtypes.FLOATS or not x.shape or margins is None or axes is None or min(margins, default=0) < 0:
        return None
    for axis, size, *sides in zip(axes, [x.shape[axis] for axis in axes], margins, margins[len(axes) :], strict=False):
        if any(sides) and isinstance(size, int) and size > 0:
            x = g.Gather(x, g.constant(np.pad(np.arange(size), sides, mode)), axis=axis)
        elif any(sides):
            places = idioms.arange(size_of(x, axis)).astype(dtypes.DOUBLE)  # CUDA pads no integers
            x = g.Gather(x, g.Pad(places, sides, mode=mode).astype(dtypes.INT64), axis=axis)
    return x


PATTERNS = [added_elements, added_slices, looked_up_rows, looked_up_slices, copied_border]
