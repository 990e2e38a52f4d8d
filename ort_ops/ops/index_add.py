"""IndexAdd: sums rows by index in a fixed order, which is the gradient of every kind of gather."""

from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Gradients, Node, Shape, Value, define, dims, dtypes, idioms, rule
from ort_ops.ir.operator import INTERNAL_DOMAIN, Port, check_rank


def index_add(updates: Value, indices: Value, rows: Value) -> Value:
    """A tensor of `rows` rows, where row r is the sum of the `updates` whose index is r."""
    return INDEX_ADD(updates, indices.astype(dtypes.INT64), idioms.scalar(rows))[0]


def _check(updates: Any, indices: Any, rows: Any) -> None:
    check_rank("Updates", updates, 1, or_more=True)
    check_rank("Indices", indices, 1)
    check_rank("Rows", rows, 0)
    if updates.shape and indices.shape and dims.differ(updates.shape[0], indices.shape[0]):
        raise InputError(f"Updates has {updates.shape[0]} rows, so Indices needs as many, but has {indices.shape[0]}.")


def _shapes(updates: Value, indices: Value, rows: Value) -> list[Shape | None]:
    count = None if rows.known is None else rows.known.item()
    return [None if updates.shape is None else (dims.fresh() if count is None else count, *updates.shape[1:])]


def check_range(indices: np.ndarray, rows: int) -> None:
    for index in np.flatnonzero((indices < -rows) | (indices >= rows))[:1]:
        raise InputError(f"Indices[{index}] is {indices[index]}, but there are only {rows} rows.")


def _reference(updates: np.ndarray, indices: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    check_range(indices, int(rows))
    total = np.zeros((int(rows), *updates.shape[1:]))
    np.add.at(total, indices, updates)
    return [total]


def _decompose(updates: Value, indices: Value, rows: Value) -> list[Value]:
    # ScatterND would be shorter, but adds from several threads at once. A long float32 sum drifts.
    g = updates.builder
    flat = g.Flatten(updates, axis=1).astype(dtypes.DOUBLE)
    zeros = idioms.full(g.vector(rows, idioms.size_of(flat, 1)), 0, flat)
    positions = g.Expand(indices[:, None], idioms.shape_of(flat))
    total = g.ScatterElements(zeros, positions, flat, axis=0, reduction="add")
    return [total.reshape(rows, idioms.shape_of(updates, 1))]


INDEX_ADD = define(
    "IndexAdd",
    INTERNAL_DOMAIN,
    inputs=(Port("Updates"), Port("Indices", types=("int64",)), Port("Rows", types=("int64",))),
    outputs=(Port("Out"),),
    check=_check,
    shapes=_shapes,
    reference=_reference,
    decompose=_decompose,
    sized_by=("Rows",),
    autocast="follows",
)


@rule("IndexAdd", INTERNAL_DOMAIN)
def _gradient(node: Node, d_out: Value) -> Gradients:
    return [d_out[node.input(1)], None, None]
