"""Rewrites lookups into forms that regions take. ONNX Runtime's GatherND would keep a step out of CUDA graphs."""

from math import prod

import numpy as np

from ort_ops.ir import Graph, Node, Results, Value, contents, dtypes, first_of, idioms, made_by, pattern, rewrite
from ort_ops.ir.exact_shapes import has_shape, shape_of
from ort_ops.ir.formulas import op, ours
from ort_ops.ops.gather_sum import GATHER_SUM, SORT_INDICES

_MOST_SPARE = 8  # times the places that a table may have for each that it fills
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def stored_array(value: Value) -> np.ndarray | None:
    """The contents of a constant of any size."""
    if node := made_by(value, *_RESHAPES, "Cast"):
        found = stored_array(node.input(0))
        is_plain = found is not None and found.dtype.kind == "i" and value.dtype == dtypes.INT64
        is_static = value.shape is not None and all(isinstance(size, int) for size in value.shape)
        return found.reshape(value.shape) if is_plain and is_static else None  # type: ignore[union-attr,arg-type]
    node = made_by(value, "Constant")
    tensor = node.attribute("value") if node else value.builder.initializers.get(value)
    return None if tensor is None else tensor.numpy()


@pattern("a lookup", lambda data, indices: op.GatherND(data, indices, batch_dims=0))
def _by_flat_position(node: Node, data: Value, indices: Value) -> Results:
    if not has_shape(data) or not has_shape(indices) or not isinstance(depth := shape_of(indices)[-1], int):
        return None
    g, position = node.builder, node.builder.constant(0)
    if depth == 1:
        return data[indices[..., 0]]
    rows = data.reshape(idioms.product(idioms.shape_of(data, 0, depth)), idioms.shape_of(data, depth))
    past_the_end = idioms.scalar(idioms.size_of(rows, 0))
    for axis in range(depth):
        size, index = idioms.scalar(idioms.size_of(data, axis)), indices[..., axis]
        position = g.Where(
            (index < -size) | (index >= size), past_the_end, position * size + g.Where(index < 0, index + size, index)
        )
    return rows[position]


@pattern("a lookup", lambda updates, indices: ours.IndexAdd(updates, indices))
def _by_inverse_table(node: Node, updates: Value, indices: Value) -> Results:
    """With constant indices each row knows its updates beforehand, as after a roll, and nothing needs sorting."""
    known = stored_array(indices)
    if (
        known is None
        or not known.size
        or not has_shape(node.output)
        or not isinstance(rows := shape_of(node.output)[0], int)
    ):
        return None
    if (
        known.min() < -rows
        or known.max() >= rows
        or (counts := np.bincount(known % rows, minlength=rows)).max() * rows > _MOST_SPARE * known.size
    ):
        return None
    g, order, places = node.builder, np.argsort(known % rows, kind="stable"), np.arange(counts.max())
    is_filled, table = places < counts[:, None], np.zeros((rows, len(places)), np.int64)
    table[is_filled] = order
    mask = g.constant(is_filled.reshape(*table.shape, *[1] * (len(shape_of(updates)) - 1)))
    return idioms.masked(idioms.widen(updates)[g.constant(table)], mask).sum(1).astype(updates)


def _as_given(indices: Value) -> Value:
    """The first tensor that holds just these entries. All sums by it then share one sort."""
    while (node := made_by(indices, *_RESHAPES, "Expand")) and has_shape(source := node.input(0)):
        if not has_shape(indices) or prod(shape_of(source)) != prod(shape_of(indices)):
            break
        indices = source
    return indices


@pattern("a lookup", lambda updates, indices, rows: ours.IndexAdd(updates, indices, rows))
def _without_storing_updates(node: Node, updates: Value, indices: Value, rows: Value) -> Results:
    """Messages along a graph's edges outnumber its nodes. An embedding's gradient has few, and a kernel for that."""
    gather = made_by(updates, "Gather")
    gather = gather if gather and gather.attribute("axis") == 0 and gather.input(1).rank == 1 else None
    if (gather is None and contents.integers(rows) is not None) or not has_shape(node.output):
        return None
    order, bounds = SORT_INDICES(node.builder.constant(0.0), _as_given(indices).reshape(-1), rows)
    picks = (gather.input(0), gather.input(1).astype(dtypes.INT64)[order]) if gather else (updates, order)
    return GATHER_SUM(*picks, bounds)[0].astype(updates)


def simplify_lookups(g: Graph) -> None:
    rewrite(g, first_of(_by_flat_position, _by_inverse_table, _without_storing_updates))
