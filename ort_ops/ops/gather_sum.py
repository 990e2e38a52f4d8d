"""IndexAdd in two halves, so that one sort serves several sums and the updates never go to memory.

SortIndices lists the updates by their row, with each row's offset. GatherSum adds up sequences of a table's rows.
"""

from typing import Any

import numpy as np

from ort_ops.ir import Shape, Value, define, dims, dtypes, idioms, sizes
from ort_ops.ir.operator import INTERNAL_DOMAIN, Port, check_rank
from ort_ops.ops.index_add import INDEX_ADD, check_range
from ort_ops.ops.sequence_expand import SEQUENCE_EXPAND_GRAD
from ort_ops.ragged import offsets

_INTEGERS = ("int64",)


def _check_sort(like: Any, indices: Any, rows: Any) -> None:
    check_rank("Indices", indices, 1)
    check_rank("Rows", rows, 0)


def _sort_shapes(like: Value, indices: Value, rows: Value) -> list[Shape | None]:
    count = None if rows.known is None else rows.known.item()
    return [indices.shape, (count + 1 if sizes.is_exact(count) else dims.fresh(),)]


def _reference_sort(like: np.ndarray, indices: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    check_range(indices, int(rows))
    targets = np.where(indices < 0, indices + rows, indices)
    order = np.argsort(targets, kind="stable")
    return [order, np.searchsorted(targets[order], np.arange(rows + 1))]


def _decompose_sort(like: Value, indices: Value, rows: Value) -> list[Value]:
    g, count = like.builder, idioms.size_of(indices, 0)
    targets = g.Where(indices < 0, indices + rows, indices)
    last = g.vector(rows)  # so that there is something to sort
    order = g.node("TopK", [g.Concat(targets, last, axis=0), count + 1], {"largest": 0}, 2).outputs[1][:-1]
    counts = INDEX_ADD.decompose(idioms.ones_like(indices).astype(dtypes.DOUBLE), indices, rows)[0]
    return [order, offsets.from_lengths(counts.astype(dtypes.INT64))]


SORT_INDICES = define(
    "SortIndices",
    INTERNAL_DOMAIN,
    inputs=(Port("Like"), *INDEX_ADD.inputs[1:]),
    outputs=(Port("Order", types=_INTEGERS), Port("Offsets", types=_INTEGERS)),
    check=_check_sort,
    shapes=_sort_shapes,
    reference=_reference_sort,
    decompose=_decompose_sort,
    sized_by=("Rows",),
)


def _check(table: Any, indices: Any, bounds: Any) -> None:
    check_rank("Table", table, 1, or_more=True)
    check_rank("Indices", indices, 1)
    SEQUENCE_EXPAND_GRAD.check(table, bounds)


def _shapes(table: Value, indices: Value, bounds: Value) -> list[Shape | None]:
    count: Any = bounds.shape[0] if bounds.shape else None
    return [table.shape and (count - 1 if sizes.is_exact(count) else dims.fresh(), *table.shape[1:])]


def _reference(table: np.ndarray, indices: np.ndarray, bounds: np.ndarray) -> list[np.ndarray]:
    check_range(indices, len(table))
    return list(SEQUENCE_EXPAND_GRAD.reference(table[indices], bounds))


GATHER_SUM = define(
    "GatherSum",
    INTERNAL_DOMAIN,
    inputs=(Port("Table"), Port("Indices", types=_INTEGERS), Port("Offsets", types=_INTEGERS)),
    outputs=(Port("Out", types=("wide",)),),
    check=_check,
    shapes=_shapes,
    reference=_reference,
    decompose=lambda table, indices, bounds: SEQUENCE_EXPAND_GRAD.decompose(idioms.widen(table)[indices], bounds),
    sized_by=(),
    takes_halves=True,
)
